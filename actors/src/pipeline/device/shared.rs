//! A rank's [`Share`] of a collective, as one launch on everybody's device memory.

use arrayvec::ArrayVec;
use fanfold_core::plan::{MAX_OPERANDS, Share, neighbours};
use fanfold_core::{Collective, Description, Result, Width};

use super::buffers::DeviceBuffers;
use super::launches::{Footprint, Launches};
use super::note::PROCESS;
use super::paths::{Offer, Paths, Worst};
use crate::gpu::{Operand, Reduce};
use crate::pipeline::node::Node;

/// Launches the rank's share and returns true, unless the ranks must run the call's plan.
pub fn launch(
    node: &Node,
    call: &Description,
    paths: &Paths,
    buffers: &DeviceBuffers<'_>,
    factor: Option<u64>,
    launches: &mut Launches,
) -> Result<bool> {
    let share_of = |rank| Share::of(call.kind, rank, node.world, call.root as usize, call.count as usize);
    let is_shared = paths.worst == Worst::Mapped && !node.graph_is_sparse();
    let (Some(mut share), [Some(input), Some(output)], true) =
        (share_of(node.rank), &buffers.regions, is_shared)
    else {
        return Ok(false);
    };
    let place = (*PROCESS, buffers.gpu.device().ordinal() as u64);
    let own = Offer { regions: [input.clone(), output.clone()], place, in_place: buffers.in_place, factor };
    let mut offers = [&own; MAX_OPERANDS];
    for (peer, path) in neighbours(node.rank, node.world).zip(&paths.paths) {
        offers[peer] = path.offer.as_ref().expect("every pair can reach each other");
    }

    // These shares lie end to end. The driver takes a process's launches one at a time, so of the
    // consecutive ranks on one GPU the first does all their shares, and the others launch nothing.
    if matches!(call.kind, Collective::AllReduce | Collective::Reduce | Collective::Broadcast) {
        if node.rank > 0 && offers[node.rank - 1].place == place {
            return Ok(true);
        }
        let followers = (node.rank + 1..node.world).take_while(|&rank| offers[rank].place == place);
        share.len += followers.filter_map(share_of).map(|share| share.len).sum::<usize>();
    }
    if share.len == 0 {
        return Ok(true);
    }

    let size = call.dtype.size();
    let part = |rank: usize, side: usize, at: usize| {
        offers[rank].regions[side].part(at * size..(at + share.len) * size)
    };
    let completion = if call.kind.reduces() {
        let source = |rank| {
            Ok(Operand {
                region: part(rank, 0, share.from)?,
                width: Width::Element,
                factor: offers[rank].factor,
            })
        };
        let sources: ArrayVec<_, MAX_OPERANDS> = share.sources.clone().map(source).collect::<Result<_>>()?;
        let targets: ArrayVec<_, MAX_OPERANDS> =
            share.targets.clone().map(|rank| part(rank, 1, share.to)).collect::<Result<_>>()?;
        buffers.gpu.reduce(&Reduce {
            dtype: call.dtype,
            op: call.op,
            world: node.world,
            count: share.len,
            sources: &sources,
            targets: &targets,
            width: Width::Element,
        })?
    } else {
        let source = share.sources.start;
        let targets = share.targets.clone().filter(|&target| target != source || !offers[source].in_place);
        let pair =
            |target| Ok((part(source, 0, share.from + target * share.stride)?, part(target, 1, share.to)?));
        buffers.gpu.copy(&targets.map(pair).collect::<Result<ArrayVec<_, MAX_OPERANDS>>>()?)?
    };
    launches.push(completion, Footprint::default());
    Ok(true)
}
