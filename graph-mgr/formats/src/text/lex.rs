//! The tokens of the text format.

use std::fmt::Display;

use rondel_status::{Result, Status, status};

pub(super) struct Lexer<'a> {
    text: &'a [u8],
    at: usize,
}

impl<'a> Lexer<'a> {
    pub fn new(text: &'a [u8]) -> Self {
        Self { text, at: 0 }
    }

    /// The next byte that is not space or a comment.
    pub fn peek(&mut self) -> Option<u8> {
        loop {
            self.at += match self.text[self.at..] {
                [b' ' | b'\t'..=b'\r', ..] | [0x1a] => 1,
                [0xc2, 0xa0, ..] => 2, // A no-break space, from a web page.
                [0xef, 0xbb, 0xbf, ..] => 3, // A byte order mark, also where files were joined.
                [b'#', ..] => self.text[self.at..]
                    .iter()
                    .take_while(|byte| !matches!(byte, b'\n' | b'\r'))
                    .count(),
                _ => return self.text.get(self.at).copied(),
            };
        }
    }

    pub fn eat(&mut self, byte: u8) -> bool {
        let found = self.peek() == Some(byte);
        self.at += usize::from(found);
        found
    }

    /// A name or a number; empty if neither comes next.
    pub fn word(&mut self) -> &'a str {
        self.peek();
        let rest = &self.text[self.at..];
        let len = rest
            .iter()
            .take_while(|&&byte| byte.is_ascii_alphanumeric() || b"_.+-".contains(&byte))
            .count();
        self.at += len;
        str::from_utf8(&rest[..len]).unwrap_or_default()
    }

    /// The name of a field: a word, or an extension's name with its brackets.
    pub fn field_name(&mut self) -> Result<&'a [u8]> {
        if self.peek() != Some(b'[') {
            let word = self.word();
            return if word.is_empty() {
                Err(self.expected("a field's name"))
            } else {
                Ok(word.as_bytes())
            };
        }
        let rest = &self.text[self.at..];
        let len = rest
            .iter()
            .position(|&byte| byte == b']')
            .ok_or_else(|| self.expected("a field's name"))?
            + 1;
        self.at += len;
        Ok(&rest[..len])
    }

    pub fn at_string(&mut self) -> bool {
        matches!(self.peek(), Some(b'"' | b'\''))
    }

    /// One quoted string, or several in a row joined.
    pub fn string(&mut self, out: &mut Vec<u8>) -> Result<()> {
        if !self.at_string() {
            return Err(self.expected("a quoted string"));
        }
        while self.at_string() {
            let quote = self.text[self.at];
            self.at += 1;
            loop {
                let byte = self.text.get(self.at).filter(|&&byte| byte != b'\n');
                let byte = *byte.ok_or_else(|| self.error("a string is not closed"))?;
                self.at += 1;
                match byte {
                    b'\\' => self
                        .escape(out)
                        .ok_or_else(|| self.error("a string holds an invalid escape"))?,
                    _ if byte == quote => break,
                    _ => out.push(byte),
                }
            }
        }
        Ok(())
    }

    fn escape(&mut self, out: &mut Vec<u8>) -> Option<()> {
        let letter = *self.text.get(self.at)?;
        self.at += usize::from(!letter.is_ascii_digit());
        let byte = match letter {
            b'0'..=b'7' => u8::try_from(self.digits(8, 3)?).ok()?,
            b'x' | b'X' => self.digits(16, 2)? as u8,
            b'u' | b'U' => {
                let character =
                    char::from_u32(self.digits(16, if letter == b'u' { 4 } else { 8 })?)?;
                out.extend(character.encode_utf8(&mut [0; 4]).as_bytes());
                return Some(());
            }
            b'\\' | b'\'' | b'"' | b'?' => letter,
            _ => 7 + b"abtnvfr".iter().position(|&known| known == letter)? as u8,
        };
        out.push(byte);
        Some(())
    }

    fn digits(&mut self, radix: u32, most: usize) -> Option<u32> {
        let digits = self.text[self.at..]
            .iter()
            .take(most)
            .map_while(|&byte| char::from(byte).to_digit(radix));
        let (count, value) =
            digits.fold((0, 0), |(count, value), digit| (count + 1, value * radix + digit));
        self.at += count;
        (count > 0).then_some(value)
    }

    pub fn expected(&mut self, wanted: impl Display) -> Status {
        if self.peek().is_none() {
            return self
                .error(format_args!("expected {wanted}, but the file ends; is it truncated?"));
        }
        let rest = String::from_utf8_lossy(&self.text[self.at..self.text.len().min(self.at + 24)])
            .into_owned();
        self.error(format_args!(
            "expected {wanted}, but found {:?}",
            rest.lines().next().unwrap_or_default()
        ))
    }

    pub fn error(&self, message: impl Display) -> Status {
        let before = &self.text[..self.at];
        let line = 1 + before.iter().filter(|&&byte| byte == b'\n').count();
        let column = 1 + before.iter().rev().take_while(|&&byte| byte != b'\n').count();
        status!(InvalidArgument, "line {line}, column {column}: {message}")
    }
}
