/// A value in transit. A dead one says that its branch of the graph was not taken, and its value
/// means nothing.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Message<T> {
    /// The value.
    pub value: T,
    /// Whether it is dead.
    pub is_dead: bool,
}

impl<T> Message<T> {
    /// A message that is not dead.
    pub fn live(value: T) -> Self {
        Self { value, is_dead: false }
    }
}
