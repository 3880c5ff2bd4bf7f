//! Regular expressions, in the syntax of RE2.

use std::sync::{Arc, Mutex};

use regex::bytes::Regex;
use rondel_ops::support::prelude::*;
use rondel_ops::support::strings::{self, Strings, quoted};

pub fn define(ops: &mut Registry) {
    ops.define("RegexFullMatch(input: string, pattern: string) -> (output: bool)", |_| {
        let cache = Cache::default();
        single(move |context| matches(context, &*cache.get(context, Anchoring::Whole)?))
    });
    // The kernel of `rondel-ops` serves savers, and knows neither Unicode's classes nor raw bytes.
    ops.overload(
        "StaticRegexFullMatch",
        |_| true,
        |spec| {
            let regex = compile(spec.attr("pattern")?, Anchoring::Whole)?;
            single(move |context| matches(context, &regex))
        },
    );
    ops.define(
        "StaticRegexReplace(input: string) -> (output: string) { pattern: string, \
         rewrite: string, replace_global: bool = true }",
        |spec| {
            let regex = compile(spec.attr("pattern")?, Anchoring::None)?;
            let rewrite = spec.attr::<&[u8]>("rewrite")?.to_vec();
            let is_global = spec.attr("replace_global")?;
            single(move |context| replace(context.input(0), &regex, &rewrite, is_global))
        },
    );
    ops.define(
        "RegexReplace(input: string, pattern: string, rewrite: string) -> (output: string) \
         { replace_global: bool = true }",
        |spec| {
            let cache = Cache::default();
            let is_global = spec.attr("replace_global")?;
            single(move |context| {
                let regex = cache.get(context, Anchoring::None)?;
                replace(context.input(0), &regex, strings::scalar(context.input(2))?, is_global)
            })
        },
    );
}

#[derive(Clone, Copy)]
enum Anchoring {
    None,
    Whole,
}

/// The pattern that a kernel was last given as its second input.
#[derive(Default)]
struct Cache(Mutex<Option<(Tensor, Arc<Regex>)>>);

impl Cache {
    fn get(&self, context: &Context, anchoring: Anchoring) -> Result<Arc<Regex>> {
        let pattern = context.input(1);
        args::expect_shape(pattern, "the pattern", &[])?;
        let mut last = self.0.lock().expect("nothing panics under it");
        if let Some((_, regex)) = last.as_ref().filter(|(known, _)| known == pattern) {
            return Ok(regex.clone());
        }
        let regex = Arc::new(compile(strings::scalar(pattern)?, anchoring)?);
        *last = Some((pattern.clone(), regex.clone()));
        Ok(regex)
    }
}

fn compile(pattern: &[u8], anchoring: Anchoring) -> Result<Regex> {
    let invalid =
        |why: &str| status!(InvalidArgument, "the pattern {} is invalid: {why}", quoted(pattern));
    let translated = translate(str::from_utf8(pattern).map_err(|_| invalid("it is not UTF-8"))?);
    let regex = Regex::new(&translated).and_then(|regex| match anchoring {
        Anchoring::None => Ok(regex),
        Anchoring::Whole => Regex::new(&format!(r"\A(?:{translated})\z")),
    });
    regex.map_err(|error| invalid(error.to_string().rsplit("error: ").next().unwrap_or_default()))
}

/// From RE2's syntax to that of `regex`. In RE2, Perl's classes are ASCII, any punctuation may be
/// escaped, classes do not nest, and a brace that starts no count is a letter.
fn translate(pattern: &str) -> String {
    let literal = |letter: char| format!(r"\x{{{:x}}}", u32::from(letter));
    let mut out = String::new();
    let mut rest = pattern;
    let mut is_in_class = false;
    while let Some(letter) = take(&mut rest) {
        match letter {
            '\\' => out += &translate_escape(&mut rest, literal),
            '[' if !is_in_class => {
                is_in_class = true;
                out.push('[');
                if rest.starts_with('^') {
                    out.extend(take(&mut rest));
                }
                if rest.starts_with(']') {
                    out.extend(take(&mut rest).map(literal));
                }
            }
            '[' if rest.starts_with(':') && rest.contains(":]") => {
                out += "[";
                out += take_through(&mut rest, ":]");
            }
            ']' if is_in_class => {
                is_in_class = false;
                out.push(']');
            }
            '[' | '&' | '~' => out += &literal(letter),
            '-' if is_in_class && (rest.starts_with('-') || out.ends_with('-')) => {
                out += &if out.ends_with(['[', '-']) { literal('-') } else { "-".into() };
            }
            '{' if !is_in_class && !starts_with_count(rest) => out += &literal('{'),
            _ => out.push(letter),
        }
    }
    out
}

fn translate_escape(rest: &mut &str, literal: impl Fn(char) -> String) -> String {
    let Some(letter) = take(rest) else { return r"\".into() };
    match letter {
        'd' => "[0-9]".into(),
        'D' => "[^0-9]".into(),
        's' => r"[\t\n\f\r ]".into(),
        'S' => r"[^\t\n\f\r ]".into(),
        'w' => "[0-9A-Za-z_]".into(),
        'W' => "[^0-9A-Za-z_]".into(),
        'b' | 'B' => format!(r"(?-u:\{letter})"),
        'C' => "(?s-u:.)".into(),
        'Q' => take_through(rest, r"\E").trim_end_matches(r"\E").chars().map(literal).collect(),
        'p' if rest.starts_with("{^") => format!(r"\P{}", take_through(rest, "}").replace('^', "")),
        'p' | 'P' | 'x' if rest.starts_with('{') => {
            format!(r"\{letter}{}", take_through(rest, "}"))
        }
        '0'..='7' if letter == '0' || rest.starts_with(|it: char| it.is_digit(8)) => {
            let more = rest.chars().take(2).take_while(|it| it.is_digit(8)).count();
            let digits = [letter].into_iter().chain((0..more).filter_map(|_| take(rest)));
            let point = digits.fold(0, |point, digit| point * 8 + digit.to_digit(8).unwrap_or(0));
            format!(r"\x{{{point:x}}}")
        }
        _ if letter.is_ascii_punctuation() || letter == ' ' => literal(letter),
        _ => format!(r"\{letter}"),
    }
}

fn take(rest: &mut &str) -> Option<char> {
    let first = rest.chars().next()?;
    *rest = &rest[first.len_utf8()..];
    Some(first)
}

fn take_through<'a>(rest: &mut &'a str, end: &str) -> &'a str {
    let (taken, after) = rest.split_at(rest.find(end).map_or(rest.len(), |at| at + end.len()));
    *rest = after;
    taken
}

fn starts_with_count(text: &str) -> bool {
    text.split_once('}').is_some_and(|(count, _)| {
        let (least, most) = count.split_once(',').unwrap_or((count, ""));
        !least.is_empty() && least.chars().chain(most.chars()).all(|it| it.is_ascii_digit())
    })
}

fn matches(context: &Context, regex: &Regex) -> Result<Tensor> {
    let input = context.input(0);
    let found = Vec::from_iter(input.as_strings()?.iter().map(|string| regex.is_match(string)));
    values::tensor(context, input.shape(), &found)
}

enum Piece {
    Text(Vec<u8>),
    Group(usize),
}

/// `\1` in a rewrite stands for a group, and `\\` for a backslash. It ends at any other escape.
fn pieces(rewrite: &[u8]) -> Vec<Piece> {
    let mut pieces = Vec::new();
    let mut bytes = rewrite.iter().copied();
    while let Some(byte) = bytes.next() {
        match ((byte == b'\\').then(|| bytes.next()), pieces.last_mut()) {
            (Some(Some(digit @ b'0'..=b'9')), _) => {
                pieces.push(Piece::Group((digit - b'0').into()))
            }
            (None | Some(Some(b'\\')), Some(Piece::Text(text))) => text.push(byte),
            (None | Some(Some(b'\\')), _) => pieces.push(Piece::Text(vec![byte])),
            _ => break,
        }
    }
    pieces
}

fn replace(input: &Tensor, regex: &Regex, rewrite: &[u8], is_global: bool) -> Result<Tensor> {
    let pieces = pieces(rewrite);
    let groups =
        pieces.iter().map(|piece| if let Piece::Group(group) = piece { *group } else { 0 });
    let last_group = groups.max().unwrap_or(0);
    if last_group >= regex.captures_len() {
        // As in RE2.
        return Ok(input.clone());
    }
    let mut groups = regex.capture_locations();
    strings::map(input, |string, out| {
        let is_inside_letter = |at: usize| string.get(at).is_some_and(|byte| byte & 0xc0 == 0x80);
        let found =
            regex.find_iter(string).filter(|it| !(it.is_empty() && is_inside_letter(it.start())));
        let mut copied = 0;
        for found in found.take(if is_global { usize::MAX } else { 1 }) {
            out.extend_from_slice(&string[copied..found.start()]);
            copied = found.end();
            if last_group > 0 {
                regex.captures_read_at(&mut groups, string, found.start());
            }
            for piece in &pieces {
                let bytes = match piece {
                    Piece::Text(text) => text,
                    Piece::Group(0) => found.as_bytes(),
                    Piece::Group(group) => {
                        groups.get(*group).map_or(&[][..], |(a, b)| &string[a..b])
                    }
                };
                Strings::default().check_room(1, out.len() + bytes.len())?;
                out.extend_from_slice(bytes);
            }
        }
        out.extend_from_slice(&string[copied..]);
        Ok(())
    })
}
