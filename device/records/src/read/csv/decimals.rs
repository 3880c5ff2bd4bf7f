//! Whether a table's numbers have decimal points or decimal commas.
//!
//! Either mark is read as the decimal one. That is wrong only for `1,234` and `1.234` where they
//! mean a thousand and more, so the file as a whole must show that they do not.

use std::borrow::Cow;

use rondel_status::{Result, bail};

use crate::names::quote;

pub(super) struct Decimals {
    /// Semicolons are the custom where points group thousands.
    doubts_points: bool,
    /// The first number with a mark.
    first: Option<Marked>,
    /// Whether some number's mark cannot be one between thousands.
    is_proven: bool,
}

struct Marked {
    mark: char,
    text: String,
    line: u64,
}

impl Decimals {
    pub fn new(delimiter: u8) -> Self {
        Self { doubts_points: delimiter == b';', first: None, is_proven: false }
    }

    /// `text` with a decimal point. What is no number is returned as it is.
    pub fn with_point<'a>(&mut self, text: &'a str, line: u64) -> Result<Cow<'a, str>> {
        let Some((whole, fraction)) = text.split_once([',', '.']) else { return Ok(text.into()) };
        let mark = char::from(text.as_bytes()[whole.len()]);
        let number =
            if mark == ',' { Cow::from(format!("{whole}.{fraction}")) } else { text.into() };
        if mark == ',' && number.parse::<f64>().is_err() {
            return Ok(text.into());
        }
        let first = self.first.get_or_insert_with(|| Marked { mark, text: text.into(), line });
        if first.mark != mark {
            bail!(
                InvalidArgument,
                "{} and {} on line {} have different decimal marks; use one, and none for thousands",
                quote(text),
                quote(&first.text),
                first.line
            );
        }
        self.is_proven = self.is_proven || !could_group_thousands(whole, fraction);
        Ok(number)
    }

    pub fn finish(self) -> Result<()> {
        if let Some(Marked { mark, text, line }) = self.first
            && !self.is_proven
            && (mark == ',' || self.doubts_points)
        {
            bail!(
                InvalidArgument,
                "line {line}: {} is ambiguous, since '{mark}' may mark decimals or thousands; write \
                 {text}0 or {}",
                quote(&text),
                text.replace(mark, "")
            );
        }
        Ok(())
    }
}

fn could_group_thousands(whole: &str, fraction: &str) -> bool {
    let whole = whole.trim_start_matches(['+', '-']);
    (1..=3).contains(&whole.len())
        && !whole.starts_with('0')
        && fraction.len() == 3
        && fraction.bytes().all(|byte| byte.is_ascii_digit())
}
