//! The ring reducer over a mesh.
//!
//! The values go segment by segment, so that a field fits in one message. A link delivers in order,
//! so a rank takes its transfers in the order in which its predecessor makes them: by step, then by
//! subdivision. Halves make their first pass as `f32`; a field is sent on as soon as it is merged,
//! so one field of scratch memory is enough.

use std::collections::BTreeMap;

use rondel_ring::{Action, Cut, Machine, Pass, Rings, Schedule, Transfer};
use rondel_simd::ElementType;
use rondel_status::Result;

use super::partial::Area;
use super::wire::Wire;
use rondel_collective_call::Arithmetic;

pub fn all_reduce(
    wire: &mut impl Wire,
    wide: &mut Area,
    arithmetic: Arithmetic,
    values: &mut [u8],
) -> Result<()> {
    let topology = wire.topology();
    let element = arithmetic.element();
    let order = topology.ranks_by_host();
    let position = topology.position(wire.rank());
    let previous = order[(position + order.len() - 1) % order.len()];
    let next = order[(position + 1) % order.len()];
    let field_bytes = topology.max_message() / if element.is_half() { 2 } else { 1 };
    // With a second subdivision, one field travels while another is merged. Both take the same way
    // round.
    let offsets: &[i64] = if values.len() > order.len() * field_bytes { &[0, 0] } else { &[0] };
    let rings = Rings::new(topology.host_sizes(), offsets)?;

    for values in values.chunks_mut(order.len() * offsets.len() * field_bytes) {
        let machine = Machine::new(
            Schedule::new(rings.clone(), values.len() / element.size(), Cut::Even),
            position,
        );
        Segment { wire, wide, arithmetic, values, previous, next }.run(machine)?;
    }
    Ok(())
}

struct Segment<'a, W> {
    wire: &'a mut W,
    wide: &'a mut Area,
    arithmetic: Arithmetic,
    values: &'a mut [u8],
    previous: usize,
    next: usize,
}

impl<W: Wire> Segment<'_, W> {
    fn run(&mut self, mut machine: Machine) -> Result<()> {
        let element = self.arithmetic.element();
        let mut awaited = BTreeMap::<_, Transfer>::new();
        let widened = |pass| element.is_half() && pass == Pass::Reduce;
        loop {
            while let Some(action) = machine.poll() {
                let field = action.field();
                let range = machine.schedule().range(action.field());
                let mine =
                    &mut self.values[range.start * element.size()..range.end * element.size()];
                let wide = self.wide.bytes(if element.is_half() { 2 * mine.len() } else { 0 });
                match action {
                    Action::Recv(transfer) => {
                        awaited.insert((transfer.step, field), transfer);
                        continue;
                    }
                    Action::Reduce(_) if element.is_half() => {
                        element.widen(mine, wide);
                        self.arithmetic
                            .merge
                            .with_element(ElementType::F32)
                            .merge(wide, self.wire.body(self.previous));
                        self.wire.release(self.previous);
                    }
                    Action::Reduce(_) => {
                        self.arithmetic.merge.merge(mine, self.wire.body(self.previous));
                        self.wire.release(self.previous);
                    }
                    Action::Finalize(_) if element.is_half() => {
                        self.arithmetic.complete().with_element(ElementType::F32).finalize(wide);
                        element.narrow(wide, mine);
                    }
                    Action::Finalize(_) => self.arithmetic.complete().finalize(mine),
                    Action::Send(transfer) if widened(transfer.pass) => {
                        if transfer.step == 0 {
                            element.widen(mine, wide);
                        }
                        self.wire.send(self.next, wide)?;
                    }
                    Action::Send(_) => self.wire.send(self.next, mine)?,
                }
                machine.complete(field, Ok(()));
            }
            let Some((_, Transfer { field, pass, range, .. })) = awaited.pop_first() else {
                return Ok(());
            };
            let mine = &mut self.values[range.start * element.size()..range.end * element.size()];
            match pass {
                Pass::Reduce => {
                    self.wire
                        .recv(self.previous, mine.len() * if widened(pass) { 2 } else { 1 })?;
                }
                Pass::Distribute => self.wire.copy(self.previous, mine)?,
            }
            machine.complete(field, Ok(()));
        }
    }
}
