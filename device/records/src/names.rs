//! The names of columns and keys.

use rondel_status::{Status, status};

use crate::Input;

/// How many names an error lists.
pub(crate) const LISTED: usize = 12;

/// Whether two names differ at most in case and in what separates their words.
pub(crate) fn are_alike(one: &str, other: &str) -> bool {
    let letters = |name| {
        let letters = str::chars(name).filter(|&c| !c.is_whitespace() && c != '_' && c != '-');
        letters.flat_map(char::to_lowercase)
    };
    letters(one).eq(letters(other))
}

/// `"a", "b", "c"`, cut short.
pub(crate) fn list(names: &[impl AsRef<str>]) -> String {
    let listed = Vec::from_iter(names.iter().take(LISTED).map(|name| quote(name.as_ref())));
    listed.join(", ") + if names.len() > LISTED { ", …" } else { "" }
}

/// A value from a file as an error shows it.
pub(crate) fn quote(text: &str) -> String {
    match text.char_indices().nth(60) {
        Some((end, _)) => format!("{:?}…", &text[..end]),
        None => format!("{text:?}"),
    }
}

/// The error for a file in which no `kind` of member has the name of an input.
pub(crate) fn not_found(kind: &str, inputs: &[Input], present: &[impl AsRef<str>]) -> Status {
    let wanted = Vec::from_iter(inputs.iter().map(|input| &input.name));
    status!(
        NotFound,
        "no {kind} is called {}; there are: {}. INPUT=FILE#NAME feeds an input from one of them",
        list(&wanted),
        list(present)
    )
}
