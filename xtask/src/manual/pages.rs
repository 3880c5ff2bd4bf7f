//! The examples in the manual's pages.

use std::fs;

use anyhow::{Context, Result, bail};
use pulldown_cmark::{CodeBlockKind, Event, Parser, Tag, TagEnd};

use crate::shell::{root, tracked_files};

pub struct Page {
    /// From the workspace's folder.
    pub path: String,
    /// The commands of its `sh` blocks, and the calls of cargo in its text.
    pub commands: Vec<String>,
    pub rust: Vec<String>,
    pub python: Vec<String>,
}

/// The README comes first.
pub fn all() -> Result<Vec<Page>> {
    let mut paths = tracked_files("*.md")?;
    paths.sort_by_key(|path| path != "README.md");
    let mut pages = Vec::new();
    for path in paths {
        let text = fs::read_to_string(root().join(&path))?;
        pages.push(Page::parse(&path, &text).with_context(|| path.clone())?);
    }
    Ok(pages)
}

impl Page {
    fn parse(path: &str, markdown: &str) -> Result<Self> {
        let mut page =
            Self { path: path.into(), commands: Vec::new(), rust: Vec::new(), python: Vec::new() };
        let mut events = Parser::new(markdown);
        while let Some(event) = events.next() {
            match event {
                Event::Code(span) if is_call_of_cargo(&span) => {
                    page.commands.push(span.to_string());
                }
                Event::Start(Tag::CodeBlock(CodeBlockKind::Fenced(language))) => {
                    let code = rest_of_block(&mut events);
                    match &*language {
                        "sh" => page.commands.extend(split_commands(&code)),
                        "rust" => page.rust.push(code),
                        "python" => page.python.push(code),
                        "text" | "mermaid" | "toml" | "json" => {}
                        _ => bail!("nothing would check a block that is marked '{language}'"),
                    }
                }
                _ => {}
            }
        }
        Ok(page)
    }

    /// A name for its files: `docs-running`.
    pub fn slug(&self) -> String {
        self.path.trim_end_matches(".md").replace('/', "-").to_lowercase()
    }
}

fn rest_of_block(events: &mut Parser<'_>) -> String {
    let mut code = String::new();
    for event in events.take_while(|event| *event != Event::End(TagEnd::CodeBlock)) {
        if let Event::Text(text) = event {
            code += &text;
        }
    }
    code
}

/// A span such as `cargo install` only names a command, and one with a word in capitals is a
/// pattern.
fn is_call_of_cargo(span: &str) -> bool {
    let words = Vec::from_iter(span.split(' '));
    let has_placeholder = span.contains(|letter: char| letter.is_uppercase() || letter == '…');
    words[0] == "cargo" && words.len() > 2 && !has_placeholder
}

/// A command is a line, and the lines that a backslash joins to it.
fn split_commands(script: &str) -> Vec<String> {
    let mut commands = Vec::new();
    let mut command = String::new();
    for line in script.lines().filter(|line| !line.is_empty()) {
        command += line;
        if line.ends_with('\\') {
            command.push('\n');
        } else {
            commands.push(std::mem::take(&mut command));
        }
    }
    commands
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn commands_are_kept_word_for_word() {
        let text =
            "`cargo install`, `cargo xtask TASK` or `cargo doc --open`\n\n```sh\na \\\n  b\nc\n```";
        let page = Page::parse("page.md", text).unwrap();
        assert_eq!(page.commands, ["cargo doc --open", "a \\\n  b", "c"]);
    }

    #[test]
    fn no_block_escapes_by_its_mark() {
        for mark in ["rust,ignore", "bash", ""] {
            assert!(Page::parse("page.md", &format!("```{mark}\nx\n```")).is_err(), "{mark}");
        }
    }
}
