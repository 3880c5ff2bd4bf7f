//! `cargo xtask manual`: runs every command and Rust example of the manual, as written.
//!
//! Commands that build or install run in the checkout. All others run in a [`Sandbox`].

mod pages;
mod programs;
mod sandbox;

use anyhow::{Context, Result, ensure};
use clap::Parser;

use self::pages::Page;
use self::sandbox::Sandbox;
use crate::shell::Run;

/// The examples that are not run here: a page, a part of the example, and why not. Such a Rust
/// example is still built.
const NOT_RUN: &[(&str, &str, &str)] = &[
    ("docs/gpu.md", "pip install nvidia-", "it serves only a GPU"),
    ("docs/gpu.md", "--on-gpus", "it needs a GPU"),
    ("docs/gpu.md", "rondel_cuda::Platform", "it needs a GPU"),
];

/// Its Rust example is a doc test of the binding, which has a workspace of its own.
const CANDLE_PAGE: &str = "docs/candle.md";

#[derive(clap::Args)]
pub struct Args {
    /// Parts of the paths of the pages to run, such as `keras` [default: all pages].
    pages: Vec<String>,
}

pub fn main(args: &Args) -> Result<()> {
    let mut pages = pages::all()?;
    if !args.pages.is_empty() {
        pages.retain(|page| args.pages.iter().any(|part| page.path.contains(part)));
        ensure!(!pages.is_empty(), "the manual has no such page");
    }
    for page in pages.iter_mut().filter(|page| page.path == CANDLE_PAGE) {
        page.rust.clear();
    }
    programs::build(&pages)?;
    for page in &pages {
        run_page(page).with_context(|| page.path.clone())?;
    }
    Ok(())
}

fn run_page(page: &Page) -> Result<()> {
    let sandbox = Sandbox::new(page)?;
    for command in page.commands.iter().filter(|command| is_run(page, command)) {
        eprintln!("{}: $ {command}", page.path);
        run_command(page, &sandbox, command)?;
    }
    for (index, code) in page.rust.iter().enumerate().filter(|(_, code)| is_run(page, code)) {
        let program = programs::path(page, index);
        eprintln!("{}: Rust example {}", page.path, index + 1);
        sandbox.shell(r#""$0""#)?.arg(&program).read()?;
        if code.contains("from_env()") {
            sandbox.shell(r#"rondel launch -n 3 -- "$0""#)?.arg(&program).read()?;
        }
    }
    Ok(())
}

fn is_run(page: &Page, example: &str) -> bool {
    let exemption =
        NOT_RUN.iter().find(|(path, part, _)| *path == page.path && example.contains(part));
    if let Some((path, part, why)) = exemption {
        eprintln!("{path}: the example with `{part}` is not run, since {why}");
    }
    exemption.is_none()
}

fn run_command(page: &Page, sandbox: &Sandbox, command: &str) -> Result<()> {
    let words = Vec::from_iter(command.split_whitespace().take_while(|&word| word != "#"));
    let printed = match words[..] {
        // `.ci/run` calls the other tasks itself, or they need an idle machine or a GPU.
        ["cargo", "xtask", ..] => return Ok(crate::Task::try_parse_from(&words[1..]).map(drop)?),
        ["cargo" | "pip", ..] => sandbox.shell_in_checkout(command)?.read()?,
        ["rondel", "worker", ..] => {
            let client = page.python.first().context("no program uses the worker")?;
            let script = format!("{command} & trap \"kill $!; wait $!\" EXIT; python -c \"$0\"");
            sandbox.shell(&script)?.arg(client).read()?
        }
        _ => sandbox.shell(command)?.read()?,
    };
    if words.ends_with(&["--fetch", "accuracy"]) {
        ensure_digits_are_learnt(&printed)?;
    }
    Ok(())
}

/// Checks the output of a run of `examples/train-digits` that fetches the accuracy.
pub fn ensure_digits_are_learnt(printed: &str) -> Result<()> {
    let last = printed.split_whitespace().last().unwrap_or_default();
    let accuracy: f64 = last.parse().with_context(|| format!("the output ends with {last:?}"))?;
    ensure!(accuracy > 0.95, "the accuracy is only {accuracy}");
    eprintln!("It reaches an accuracy of {accuracy}.");
    Ok(())
}
