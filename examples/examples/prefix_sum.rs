//! A collective that Fanfold does not have, composed of sends and reductions: each rank gets the sum of
//! its own values and those of all lower ranks.
//!
//!     cargo run --example prefix_sum

use std::process::ExitCode;

use anyhow::{Result, bail, ensure};
use fanfold::Communicator;
use fanfold::custom::{Cut, Expected, Goal, Operand, PlanBuilder, Span, Width};

fn main() -> ExitCode {
    fanfold_examples::run(4, rank_main())
}

/// One rank's plan, for up to 8 ranks: send to every higher rank, and sum what the lower ones sent.
fn prefix_sum(plan: &mut PlanBuilder, order: impl Fn(&mut Vec<Operand>)) {
    let rank = plan.rank();
    for higher in rank + 1..plan.world() {
        plan.send(0, higher, Span::input(0));
    }
    let mut operands: Vec<_> =
        (0..rank).map(|from| Operand::Incoming { from, width: Width::Element }).collect();
    operands.push(Operand::Local(Span::input(0)));
    order(&mut operands);
    plan.reduce(0, operands, Span::output(0));
}

async fn rank_main() -> Result<()> {
    let comm = Communicator::from_env().await?;
    let rank = comm.rank();
    let goal = Goal::new(|rank, block| Expected::Reduced { ranks: 0..rank + 1, block });

    // The checker refuses a plan that would add floats in another order.
    match comm.compose(Cut::Even(1), &goal, |plan| prefix_sum(plan, |operands| operands.rotate_right(1))) {
        Err(flaw) if rank == 0 => println!("refused: {flaw}"),
        Ok(_) if comm.world_size() > 2 => bail!("the checker passed a plan that is out of order"),
        _ => {}
    }

    let scan = comm.compose(Cut::Even(1), &goal, |plan| prefix_sum(plan, |_| {}))?;
    let (own, mut sums) = (vec![rank as f32 + 1.0; 1 << 20], vec![0.0; 1 << 20]);
    scan.run(&comm, &own, &mut sums).await?;

    let expected = ((rank + 1) * (rank + 2) / 2) as f32;
    ensure!(sums.iter().all(|&sum| sum == expected), "rank {rank} should have {expected} throughout");
    println!("rank {rank} gave {} and got {expected}", own[0]);
    Ok(comm.close().await?)
}
