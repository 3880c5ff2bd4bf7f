//! The op that puts a tuple into its device's outfeed queue.

use rondel_device::OutfeedItem;
use rondel_kernel::{Context, Kernel, Registry, Step};
use rondel_rendezvous::FrameIter;
use rondel_status::{Result, ensure};
use rondel_tensor::PartialShape;

const SIGNATURE: &str = "stateful Outfeed(token: int32, values: dtypes) -> (next_token: int32) \
                         { consumer: int, dtypes: list(type), shapes: list(shape) = [] }";

pub(super) fn define(ops: &mut Registry) {
    ops.define(SIGNATURE, |spec| {
        let consumer = u32::try_from(spec.attr::<i64>("consumer")?).unwrap_or(0);
        ensure!(consumer != 0, InvalidArgument, "Consumer ID cannot be a reserved value");
        Ok(Box::new(Outfeed { consumer, shapes: spec.attr("shapes")? }))
    });
}

struct Outfeed {
    consumer: u32,
    shapes: Vec<PartialShape>,
}

impl Kernel for Outfeed {
    fn compute(&self, context: &mut Context<'_>) -> Result<()> {
        let token = context.take_input(0);
        let consumer = self.consumer;
        let values: Vec<_> =
            (1..context.input_count()).map(|index| context.take_input(index)).collect();
        for (value, declared) in values.iter().zip(&self.shapes) {
            let dtype = value.dtype();
            let shape = value.shape();
            ensure!(
                declared.admits(shape),
                InvalidArgument,
                "Shape {dtype}{shape} does not match the declared shape {declared} of consumer {consumer}"
            );
        }
        let queue = context.device().outfeed();
        match queue.try_push(OutfeedItem { consumer, values })? {
            None => context.set_output(0, token),
            Some(item) => {
                let done = context.defer();
                queue.push(
                    item,
                    context.step().cancel_token(),
                    Box::new(|admitted| done.finish_with(admitted.map(|()| token))),
                );
            }
        }
        Ok(())
    }

    fn waits_for(&self, _: &Step, _: FrameIter) -> Option<String> {
        Some("the receiver to make room in the outfeed queue".into())
    }
}
