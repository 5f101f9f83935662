//! Lets the application's kernels use the guards of a window on a GPU, as they use a device buffer.

use fanfold_core::{Element, Result};

use super::{WindowRead, WindowWrite};
use crate::DeviceBuffer;
use crate::device::interop::{readable, writable};

readable!(WindowRead<'_, DeviceBuffer<T>>, WindowWrite<'_, DeviceBuffer<T>> => |guard| (
    guard.len(),
    guard.1.buffer.stream(),
    guard.0.region()
));
writable!(WindowWrite<'_, DeviceBuffer<T>> => |guard| guard.0.region());
