//! Stacks, in which a loop keeps values for its gradient.

use std::sync::Arc;

use rondel_sync::Mutex;

use super::check_items;
use super::container::{handles, with};
use crate::support::prelude::*;

pub(super) fn define(ops: &mut Registry) {
    stacks(ops, "V2", "max_size: int32", "resource");
    stacks(ops, "", "", "ref string");
}

struct Stack {
    items: Vec<Tensor>,
    capacity: Option<usize>,
}

fn stacks(ops: &mut Registry, version: &str, size: &str, handle: &str) {
    let attrs = "{ elem_type: type, stack_name: string = '' }";
    ops.define(&format!("stateful Stack{version}({size}) -> (handle: {handle}) {attrs}"), |spec| {
        handles(spec, |context| {
            let capacity = context
                .inputs()
                .next()
                .map_or(Ok(-1), |size| args::int(size, "max_size"))?
                .try_into()
                .ok();
            Ok(Arc::new(Mutex::new(Stack { items: Vec::new(), capacity })))
        })
    });
    let signature = |name, rest| format!("stateful Stack{name}{version}(handle: {handle}{rest}");
    ops.define(
        &signature("Push", ", elem: T) -> (output: T) { T: type, swap_memory: bool = false }"),
        |_| {
            single(|context| {
                let item = context.take_input(1);
                with(context, |stack: &mut Stack| {
                    let len = check_items(stack.items.len() + 1)?;
                    ensure!(
                        stack.capacity.is_none_or(|capacity| len <= capacity),
                        InvalidArgument,
                        "the stack is full"
                    );
                    stack.items.push(item.clone());
                    Ok(item)
                })
            })
        },
    );
    ops.define(&signature("Pop", ") -> (elem: elem_type) { elem_type: type }"), |spec| {
        let dtype: DType = spec.attr("elem_type")?;
        single(move |context| {
            let item = with(context, |stack: &mut Stack| {
                Ok(stack.items.pop_if(|item| item.dtype() == dtype))
            })?;
            item.ok_or_else(|| {
                status!(InvalidArgument, "the stack has no tensor of {dtype} to pop")
            })
        })
    });
    ops.define(&signature("Close", ")"), |_| {
        kernel(|context| {
            with(context, |stack: &mut Stack| Ok(std::mem::take(&mut stack.items))).map(drop)
        })
    });
}
