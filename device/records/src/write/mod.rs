//! Named arrays as JSON, JSON Lines or CSV.
//!
//! A complex number is its two parts along a last axis, and a quantised one its integer. The numbers
//! that are not finite are `NaN`, `Infinity` and `-Infinity`, which in JSON are strings.

mod csv;
mod json;
mod table;

use std::fmt::Debug;

use rondel_status::{Result, bail};
use rondel_tensor::{Tensor, with_element};

pub use self::csv::csv;
pub use self::json::{json, json_lines};
pub use self::table::count_rows;

/// An element of a tensor of real numbers or booleans, in the fewest digits that read back as it.
fn spell(numbers: &Tensor, index: usize) -> Result<String> {
    fn spell(number: impl Debug) -> String {
        let digits = format!("{number:?}");
        if digits.ends_with("inf") { digits.replace("inf", "Infinity") } else { digits }
    }
    with_element!(
        numbers.dtype(),
        T => Ok(spell(numbers.as_slice::<T>()?[index])),
        _ => bail!(InvalidArgument, "a file cannot hold a tensor of {}", numbers.dtype())
    )
}
