use rondel_partition::{Request, Source};
use rondel_status::Result;

use crate::notation::{check, ops, parse, request, sorted};

/// Each node that is kept, as `name=Op`, apart from those of the fetches.
fn extracted(graph: &str, request: &Request) -> Result<String> {
    let nodes = Source::new(parse(graph))?.extract(request, &ops())?;
    let kept = nodes.iter().filter(|node| node.op != "_Retval");
    Ok(sorted(kept.map(|node| format!("{}={}", node.name, node.op))))
}

#[test]
fn a_step_keeps_only_what_it_needs() {
    let graph = "x Placeholder; y Neg x; z Neg y; after NoOp ^x; other Unknown z";
    let cases = [
        ("y", "x=Placeholder y=Neg"),
        ("+x z", "x=_Arg y=Neg z=Neg"),
        ("+y z", "y/_feed_0=_Arg z=Neg"),
        ("+y:0 y", "y/_feed_0=_Arg"),
        ("+x ^after", "after=NoOp x=_Arg"),
        ("+x +x:0 y", "error: InvalidArgument: 'x:0' is fed twice"),
        ("+w y", "error: InvalidArgument: cannot feed 'w'"),
        ("othre", "error: did you mean 'other'?"),
        ("^gone", "error: NotFound: cannot run 'gone'"),
    ];
    for (wanted, expected) in cases {
        check(wanted, extracted(graph, &request(wanted)), expected);
    }
    check("twins", extracted("x Const; x Const", &request("x")), "error: two nodes are called 'x'");
}

#[test]
fn unsupported_nodes_are_skipped_unless_a_variable_needs_them() {
    let cases = [
        ("t Table; u Neg t; end NoOp ^u", "end=NoOp t=NoOp u=NoOp"),
        ("r Random; t Import r; end NoOp ^t", "end=NoOp r=Random t=NoOp"),
        ("v VarHandleOp; t Table; end Assign v t", "end=Assign t=Table v=VarHandleOp"),
        ("v VarHandleOp; i Identity v; end Update i", "end=Update i=Identity v=VarHandleOp"),
    ];
    for (graph, expected) in cases {
        check(graph, extracted(graph, &request("^end").skip_unsupported()), expected);
    }
}
