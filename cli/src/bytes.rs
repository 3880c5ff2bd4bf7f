//! Sizes on the command line.

/// Parses a number of bytes, with an optional `KiB`, `MiB` or `GiB`.
pub fn parse(text: &str) -> Result<usize, String> {
    let units = [("KiB", 1 << 10), ("MiB", 1 << 20), ("GiB", 1 << 30), ("", 1)];
    let bytes = units.into_iter().find_map(|(suffix, unit)| {
        let count: usize = text.strip_suffix(suffix)?.trim().parse().ok()?;
        count.checked_mul(unit)
    });
    bytes.ok_or_else(|| "expected a size such as 8, 64KiB, 512MiB or 4GiB".into())
}
