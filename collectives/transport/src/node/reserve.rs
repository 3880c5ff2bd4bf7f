//! Memory for a message that arrives in pieces.

use rondel_status::{Result, status};

/// The most that is reserved on the sender's word. Beyond it, the room doubles as the data comes.
const FIRST_RESERVATION: usize = 64 << 20;

/// Makes room in `data` for at least `more` of the bytes that are still `coming`.
pub fn reserve(data: &mut Vec<u8>, more: usize, coming: usize) -> Result<()> {
    let have = data.len();
    if data.capacity() - have >= more {
        return Ok(());
    }
    let allowed = FIRST_RESERVATION.saturating_sub(have).max(have).max(more);
    let result = data.try_reserve_exact(coming.min(allowed));
    result.map_err(|_| {
        status!(
            ResourceExhausted,
            "no memory for a transfer of {} bytes",
            have.saturating_add(coming)
        )
    })
}
