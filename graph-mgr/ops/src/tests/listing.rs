//! `docs/ops.md`, which is generated from the registry.

use std::path::Path;

const INTRODUCTION: &str = "\
# Ops

This page is generated: `RONDEL_UPDATE=1 cargo test -p rondel-ops listing`. Control flow, function calls, transfers and
the outfeed belong to the runtime, and are not listed. To add an op, define its signature and kernel together; the docs
of `rondel-kernel` open with an example. [Files](formats.md#limits) has the limits.

A line gives the inputs, the outputs and, in braces, the attributes with their defaults. `N*T` is `N` tensors of the
type `T`.

## Types

Ops that move data take booleans, integers, floats and strings. Arithmetic takes every integer and floating-point type
on which it has a meaning. Complex and quantised types are not supported.

## Differences from TensorFlow on a CPU

- Types below 32 bits compute in 32 and are rounded once, at the end of an op, so their sums are more exact.
- Means of integers sum in 64 bits, also in `SegmentMean`.
- The bits of a result do not depend on the number of threads. Indices that repeat in a scatter apply in order.
- Channels may come first, and the gradients of convolutions take dilations and groups.
- Convolutions of `int32` and `MaxPoolGrad` of integers compute in `float64`, which is exact below 2⁵³.
- A scatter can replace strings, but cannot add them, so `ScatterNd` takes none.
- `Unique` and `ListDiff` take 0 and -0 for one value in every type, also in those of 16 bits.
- Seeded and stateless random ops draw TensorFlow's numbers, by Philox. ThreeFry is not supported.
- `tf.data`, queues, lookup tables, `ParseExample`, `PyFunc` and XLA's ops are missing, and their errors say so.
";

#[test]
fn the_list_of_ops_is_fresh() {
    type Define = fn(&mut rondel_kernel::Registry);
    let families: [(&str, Define); 10] = [
        ("Arrays", crate::array::define),
        ("Arithmetic", crate::math::define),
        ("Neural networks", crate::nn::define),
        ("State and containers", crate::state::define),
        ("Random numbers", crate::random::define),
        ("Collectives", crate::collective::register),
        ("What replicas add to a step", crate::replicas::define),
        ("Strings", crate::text::define),
        ("Files", crate::files::define),
        ("Checks and prints", crate::debug::define),
    ];
    let mut page = INTRODUCTION.to_owned();
    let mut listed = 0;
    for (title, define) in families {
        let mut ops = rondel_kernel::Registry::new();
        define(&mut ops);
        let lines: Vec<_> = ops
            .signatures()
            .iter()
            .map(|signature| signature.to_string().replace('\n', "\\n"))
            .collect();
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
