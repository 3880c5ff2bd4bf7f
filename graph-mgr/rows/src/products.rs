//! The rules of matrix products.

use rondel_graph::Node;

use crate::facts::{Facts, Rows};

/// The name of an axis in an equation.
#[derive(Clone, Copy, PartialEq)]
enum Label {
    Letter(char),
    /// One of the axes that `...` stands for, counted from the last.
    Broadcast(usize),
}

pub fn matmul(node: &Node, operands: &[&Facts]) -> Option<Facts> {
    let is_set = |names: [&str; 2]| names.iter().any(|name| node.attrs.get(name).unwrap_or(false));
    let left = if is_set(["transpose_a", "adj_x"]) { "ki" } else { "ik" };
    let right = if is_set(["transpose_b", "adj_y"]) { "jk" } else { "kj" };
    let batch = if node.op() == "MatMul" { "" } else { "..." };
    einsum(&format!("{batch}{left},{batch}{right}->{batch}ij"), operands)
}

pub fn einsum(equation: &str, operands: &[&Facts]) -> Option<Facts> {
    let (terms, result) = equation.split_once("->")?;
    let mut inputs = Vec::new();
    let mut most_broadcast = 0;
    for (term, operand) in terms.split(',').zip(operands) {
        let mut broadcast = 0;
        if term.contains("...") {
            broadcast = operand.rank?.checked_sub(labels(term, 0).len())?;
        }
        most_broadcast = most_broadcast.max(broadcast);
        inputs.push(labels(term, broadcast));
    }
    let output = labels(result, most_broadcast);

    let mut rows = Rows::Independent;
    for (labels, operand) in inputs.iter().zip(operands) {
        rows = rows.and(match operand.rows {
            Rows::Along(axis) => {
                let label = labels.get(axis)?;
                output.iter().position(|kept| kept == label).map_or(Rows::Reduced, Rows::Along)
            }
            other => other,
        });
    }
    Some(Facts::new(rows, Some(output.len())))
}

fn labels(term: &str, broadcast: usize) -> Vec<Label> {
    let letters = |text: &str| Vec::from_iter(text.trim().chars().map(Label::Letter));
    let Some((before, after)) = term.split_once("...") else { return letters(term) };
    [letters(before), (0..broadcast).rev().map(Label::Broadcast).collect(), letters(after)].concat()
}
