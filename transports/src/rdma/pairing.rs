//! Which of two ranks' cards to connect. Both ends work out the same from what they have offered.

use std::cmp::Reverse;

use serde::{Deserialize, Serialize};

use super::MOST_RAILS;
use super::card::Card;
use super::nearness::Slot;
use super::survey::Profile;
use super::verbs::Route;

/// More than any host has for one rank, and it bounds what a peer can make this end compare.
const MOST_OFFERS: usize = 32;

/// A card that an end is willing to use.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Offer {
    card: u8,
    pub profile: Profile,
    /// From the rank's GPU.
    distance: u8,
}

/// Lower is better. Traffic stripes over the best rails that are up, and the others are spares.
pub type Tier = (Reverse<u32>, u8);

/// The two ends of a rail.
#[derive(Clone, Copy)]
pub struct Track {
    pub card: &'static Card,
    pub remote_card: u8,
    pub route: Route,
    pub tier: Tier,
}

/// The cards called `names`, or else all of them with their distances from the rank's GPU.
pub fn offers(names: Option<&[String]>, local_rank: usize) -> Result<Vec<Offer>, String> {
    let cards = Card::all()?;
    let gpu = if names.is_none() { Slot::of_gpu(local_rank) } else { None };
    let has_name = |card: &Card, name: &str| {
        [card.name(), card.name().split(':').next().unwrap_or_default()]
            .iter()
            .any(|own| own.eq_ignore_ascii_case(name))
    };
    if let Some(name) =
        names.into_iter().flatten().find(|name| !cards.iter().any(|card| has_name(card, name)))
    {
        let usable: Vec<_> = cards.iter().map(Card::name).collect();
        let why = format!("{name:?} is not among the usable devices, which are {}", usable.join(", "));
        tracing::warn!(why, "an RDMA device that was asked for is left out");
        if !cards.iter().any(|card| names.into_iter().flatten().any(|name| has_name(card, name))) {
            return Err(why);
        }
    }
    let offer = |card: &Card| Offer {
        card: card.index,
        profile: card.port.profile.clone(),
        distance: Slot::distance(gpu.as_ref(), card.slot.as_ref()),
    };
    let is_wanted = |card: &&Card| names.is_none_or(|names| names.iter().any(|name| has_name(card, name)));
    Ok(cards.iter().filter(is_wanted).map(offer).collect())
}

/// The rails to try, best first, each with the name of the peer's card. Exactly one end `leads`.
pub fn tracks(ours: &[Offer], theirs: &[Offer], leads: bool) -> Vec<(Track, String)> {
    let pairs = match leads {
        true => pair_up(ours, theirs),
        false => pair_up(theirs, ours).into_iter().map(|[theirs, ours]| [ours, theirs]).collect(),
    };
    let track = |[ours, theirs]: [&Offer; 2]| {
        let card = Card::opened().get(usize::from(ours.card))?;
        let route = card.port.route_to(&theirs.profile);
        let track = Track { card, remote_card: theirs.card, route, tier: tier([ours, theirs]) };
        Some((track, theirs.profile.name.clone()))
    };
    pairs.into_iter().filter_map(track).collect()
}

fn tier([a, b]: [&Offer; 2]) -> Tier {
    (Reverse(a.profile.megabits.min(b.profile.megabits)), a.distance.saturating_add(b.distance))
}

/// Each card is used once. Cards of one subnet, and then of one name, are the likeliest to share a wire.
fn pair_up<'a>(first: &'a [Offer], second: &'a [Offer]) -> Vec<[&'a Offer; 2]> {
    let all =
        first.iter().take(MOST_OFFERS).flat_map(|a| second.iter().take(MOST_OFFERS).map(move |b| [a, b]));
    let mut candidates: Vec<_> = all.filter(|[a, b]| a.profile.suits(&b.profile)).collect();
    candidates.sort_by_key(|&[a, b]| {
        (!a.profile.shares_subnet(&b.profile), tier([a, b]), a.profile.name != b.profile.name)
    });
    let mut pairs = Vec::<[&Offer; 2]>::new();
    for [a, b] in candidates {
        if pairs.iter().all(|[first, second]| first.card != a.card && second.card != b.card) {
            pairs.push([a, b]);
        }
    }
    pairs.sort_by_key(|&pair| tier(pair));
    pairs.truncate(MOST_RAILS);
    pairs
}

#[cfg(test)]
mod tests {
    use std::net::Ipv4Addr;

    use super::*;

    /// Each card's subnet, speed in Gb/s and distance.
    fn host(cards: &[(u8, u32, u8)]) -> Vec<Offer> {
        let offer = |(card, &(subnet, speed, distance)): (u8, &(u8, u32, u8))| {
            let gid = Ipv4Addr::new(10, 0, subnet, 1).to_ipv6_mapped().octets();
            let (name, megabits) = (format!("mlx5_{card}"), speed * 1000);
            let profile =
                Profile { name, is_roce: true, gid, lid: 0, needs_gid: true, mtu: 5, reads: 16, megabits };
            Offer { card, profile, distance }
        };
        (0..).zip(cards).map(offer).collect()
    }

    fn paired(first: &[Offer], second: &[Offer]) -> Vec<[u8; 2]> {
        pair_up(first, second).into_iter().map(|pair| pair.map(|offer| offer.card)).collect()
    }

    #[test]
    fn on_one_subnet_the_cards_nearest_the_two_gpus_come_first() {
        let (first, second) = (host(&[(0, 400, 0), (0, 400, 3)]), host(&[(0, 400, 3), (0, 400, 0)]));
        assert_eq!(paired(&first, &second), [[0, 1], [1, 0]]);
    }

    #[test]
    fn rails_stay_within_their_subnets() {
        let (first, second) = (host(&[(1, 400, 0), (2, 400, 3)]), host(&[(1, 400, 3), (2, 400, 0)]));
        assert_eq!(paired(&first, &second), [[0, 0], [1, 1]]);
    }

    #[test]
    fn a_slow_card_is_only_a_spare_and_there_are_four_rails_at_most() {
        let cards = [(0, 25, 0), (1, 400, 3), (2, 400, 3), (3, 400, 3), (4, 400, 3)];
        assert_eq!(paired(&host(&cards[..2]), &host(&cards[..2])), [[1, 1], [0, 0]]);
        assert_eq!(paired(&host(&cards), &host(&cards)), [[1, 1], [2, 2], [3, 3], [4, 4]]);
    }

    #[test]
    fn infiniband_does_not_meet_roce() {
        let mut infiniband = host(&[(0, 400, 0)]);
        infiniband[0].profile.is_roce = false;
        assert!(paired(&infiniband, &host(&[(0, 400, 0)])).is_empty());
    }
}
