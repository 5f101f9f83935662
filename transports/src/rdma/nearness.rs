//! How far a card is from a GPU, by the PCI tree in sysfs. No GPU driver is started for this.

use std::path::{Path, PathBuf};

const PCI_DEVICES: &str = "/sys/bus/pci/devices";
/// NVIDIA's and AMD's.
const GPU_VENDORS: [&str; 2] = ["0x10de", "0x1002"];
/// Displays, and accelerators that have no output.
const GPU_CLASSES: [&str; 2] = ["0x03", "0x12"];

/// A device's place in the PCI tree.
#[derive(Clone, Debug)]
pub struct Slot {
    /// Below `/sys/devices`: the host bridge, the root port, any switches, and the device.
    path: PathBuf,
    numa_node: String,
}

fn attribute(device: &Path, name: &str) -> String {
    std::fs::read_to_string(device.join(name)).unwrap_or_default().trim().to_owned()
}

impl Slot {
    fn at(link: &Path) -> Option<Self> {
        let path = link.canonicalize().ok()?;
        Some(Self {
            numa_node: attribute(&path, "numa_node"),
            path: path.strip_prefix("/sys/devices").ok()?.into(),
        })
    }

    /// `name` may end in `:PORT`.
    pub fn of_card(name: &str) -> Option<Self> {
        Self::at(&Path::new("/sys/class/infiniband").join(name.split(':').next()?).join("device"))
    }

    /// `id` is as in `0000:3b:00.0`.
    pub fn of_pci_id(id: &str) -> Option<Self> {
        Self::at(&Path::new(PCI_DEVICES).join(id.to_ascii_lowercase()))
    }

    /// The GPU that a rank uses by convention: the `local_rank`th of those that it may see.
    pub fn of_gpu(local_rank: usize) -> Option<Self> {
        let is_gpu = |device: &PathBuf| {
            GPU_VENDORS.contains(&&*attribute(device, "vendor"))
                && GPU_CLASSES.iter().any(|class| attribute(device, "class").starts_with(class))
        };
        let devices = std::fs::read_dir(PCI_DEVICES).ok()?.flatten().map(|entry| entry.path());
        let mut gpus: Vec<_> = devices.filter(is_gpu).collect();
        gpus.sort();
        let visible = ["CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"];
        let visible = visible.into_iter().find_map(|name| std::env::var(name).ok());
        Self::at(gpus.get(gpu_index(local_rank, gpus.len(), visible.as_deref())?)?)
    }

    /// From 0 behind one switch to 3 across sockets. Where a place is not known, all are equally far.
    pub fn distance(a: Option<&Self>, b: Option<&Self>) -> u8 {
        let Some((a, b)) = a.zip(b) else { return 3 };
        match a.path.iter().zip(&b.path).take_while(|(a, b)| a == b).count() {
            2.. => 0,
            1 => 1,
            0 if a.numa_node == b.numa_node => 2,
            0 => 3,
        }
    }
}

/// `None` if the visible ones are not given by number.
fn gpu_index(local_rank: usize, count: usize, visible: Option<&str>) -> Option<usize> {
    let Some(visible) = visible else { return local_rank.checked_rem(count) };
    let visible: Vec<_> = visible.split(',').collect();
    visible[local_rank % visible.len()].trim().parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn distance_grows_from_a_shared_switch_to_another_socket() {
        let slot = |path: &str, node: &str| Slot { path: path.into(), numa_node: node.into() };
        let gpu = slot("pci0000:16/0000:16:01.0/0000:17:00.0/0000:18:00.0/0000:19:00.0", "0");
        let cards = [
            slot("pci0000:16/0000:16:01.0/0000:17:00.0/0000:18:01.0/0000:1a:00.0", "0"),
            slot("pci0000:16/0000:16:03.0/0000:20:00.0", "0"),
            slot("pci0000:38/0000:38:01.0/0000:39:00.0", "0"),
            slot("pci0000:97/0000:97:01.0/0000:98:00.0", "1"),
        ];
        assert_eq!(cards.map(|card| Slot::distance(Some(&gpu), Some(&card))), [0, 1, 2, 3]);
    }

    #[test]
    fn a_rank_takes_its_turn_among_the_visible_gpus() {
        let lists = [None, Some("6"), Some("4, 5"), Some("GPU-8932f937"), Some("")];
        assert_eq!(lists.map(|list| gpu_index(3, 8, list)), [Some(3), Some(6), Some(5), None, None]);
        assert_eq!(gpu_index(3, 0, None), None);
    }
}
