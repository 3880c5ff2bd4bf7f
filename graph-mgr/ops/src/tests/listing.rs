//! `docs/ops.md`, which is generated from the registry.

use std::path::Path;

const INTRODUCTION: &str = "\
# Ops

This page is generated: `RONDEL_UPDATE=1 cargo test -p rondel-ops listing`. Control flow, function calls, transfers and
the outfeed belong to the runtime, and are not listed. [Kernels](kernels.md) has the types, the limits and how to add an
op.

A line gives the inputs, the outputs and, in braces, the attributes with their defaults. `N*T` is `N` tensors of the
type `T`.
";

#[test]
fn the_list_of_ops_is_fresh() {
    type Define = fn(&mut rondel_kernel::Registry);
    let families: [(&str, Define); 9] = [
        ("Arrays", crate::array::define),
        ("Arithmetic", crate::math::define),
        ("Neural networks", crate::nn::define),
        ("State and containers", crate::state::define),
        ("Random numbers", crate::random::define),
        ("Collectives", crate::collective::register),
        ("Strings", crate::text::define),
        ("Files", crate::files::define),
        ("Checks and prints", crate::debug::define),
    ];
    let (mut page, mut listed) = (INTRODUCTION.to_owned(), 0);
    for (title, define) in families {
        let mut ops = rondel_kernel::Registry::new();
        define(&mut ops);
        let lines: Vec<_> =
            ops.signatures().iter().map(|signature| signature.to_string().replace('\n', "\\n")).collect();
        page += &format!("\n## {title} ({})\n\n```text\n{}\n```\n", lines.len(), lines.join("\n"));
        listed += lines.len();
    }
    assert_eq!(listed, super::OPS.signatures().len(), "a family is missing, or two define one op");

    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../docs/ops.md");
    if std::env::var_os("RONDEL_UPDATE").is_some() {
        std::fs::write(&path, &page).unwrap();
    }
    let fresh = std::fs::read_to_string(path).unwrap().lines().eq(page.lines());
    assert!(fresh, "docs/ops.md is stale: run this test with RONDEL_UPDATE=1");
}
