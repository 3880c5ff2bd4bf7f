//! The plot of all-reduce speed-ups, as SVG.

use std::fmt::{self, Write};

use super::{Figures, SIZES};

const LEFT: f64 = 56.0;
const RIGHT: f64 = 540.0;
const TOP: f64 = 48.0;
const BOTTOM: f64 = 320.0;

/// Okabe and Ito's colours, which stay apart for colour-blind readers.
const COLOURS: [&str; 9] = [
    "#0072b2", "#56b4e9", "#009e73", "#d55e00", "#e69f00", "#cc79a7", "#000000", "#f0e442",
    "#999999",
];

/// One line for each series, on logarithmic axes. Labels are our own, and need no escaping.
pub fn speedups(series: &[(String, Figures)]) -> Result<String, fmt::Error> {
    let powers =
        || series.iter().flat_map(|(_, ratios)| ratios).flatten().map(|ratio| ratio.log2());
    let low = powers().fold(0.0, f64::min).floor();
    let high = powers().fold(1.0, f64::max).ceil();
    let y = |ratio: f64| BOTTOM - (BOTTOM - TOP) * (ratio.log2() - low) / (high - low);
    let first = SIZES[0].0 as f64;
    let last = SIZES[SIZES.len() - 1].0 as f64;
    let x = |bytes: usize| {
        LEFT + 16.0 + (RIGHT - LEFT - 32.0) * (bytes as f64 / first).ln() / (last / first).ln()
    };

    let mut svg = String::new();
    writeln!(
        svg,
        r#"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 780 360" font-family="sans-serif" font-size="12">"#
    )?;
    writeln!(svg, r#"<rect width="780" height="360" fill="white"/>"#)?;
    writeln!(
        svg,
        r#"<text x="{LEFT}" y="26" font-size="15">All-reduce: speed-up over the best peer at each size</text>"#
    )?;
    for ratio in (low as i32..=high as i32).map(|power| 2f64.powi(power)) {
        let level = y(ratio);
        let colour = if ratio == 1.0 { "black" } else { "gainsboro" };
        writeln!(svg, r#"<path d="M{LEFT} {level:.1}H{RIGHT}" stroke="{colour}"/>"#)?;
        writeln!(
            svg,
            r#"<text x="{}" y="{:.1}" text-anchor="end">{ratio}×</text>"#,
            LEFT - 8.0,
            level + 4.0
        )?;
    }
    for (bytes, label) in SIZES {
        writeln!(
            svg,
            r#"<text x="{:.1}" y="{}" text-anchor="middle">{label}</text>"#,
            x(bytes),
            BOTTOM + 22.0
        )?;
    }
    for (index, ((label, ratios), colour)) in series.iter().zip(COLOURS.iter().cycle()).enumerate()
    {
        let points: Vec<_> = SIZES
            .iter()
            .zip(ratios)
            .filter_map(|(&(bytes, _), &ratio)| Some(format!("{:.1},{:.1}", x(bytes), y(ratio?))))
            .collect();
        writeln!(
            svg,
            r#"<polyline points="{}" fill="none" stroke="{colour}" stroke-width="2.5"/>"#,
            points.join(" ")
        )?;
        let level = TOP + 10.0 + 22.0 * index as f64;
        writeln!(
            svg,
            r#"<path d="M{} {level}h24" stroke="{colour}" stroke-width="2.5"/>"#,
            RIGHT + 16.0
        )?;
        writeln!(svg, r#"<text x="{}" y="{}">{label}</text>"#, RIGHT + 46.0, level + 4.0)?;
    }
    Ok(svg + "</svg>\n")
}
