//! The sizes of a convolution, which all its kernels take.

use crate::nn::window::Window;

/// A convolution whose channels fall into groups. The filter is a matrix with a row for each tap
/// and channel of one group, and a column for each output channel. A depthwise filter is that too,
/// with a group for each channel.
pub(super) struct Conv {
    pub window: Window,
    pub groups: usize,
    /// The output's channels.
    pub filters: usize,
}

impl Conv {
    pub fn is_depthwise(&self) -> bool {
        self.groups == self.window.channels && self.groups > 1
    }
}
