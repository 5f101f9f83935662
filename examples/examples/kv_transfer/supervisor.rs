//! Starts the services, and is their client.

use anyhow::{Context, Result, bail, ensure};
use fanfold::Address;
use fanfold::rpc::Client;
use fanfold_examples::{Process, Scheduler};
use futures::TryStreamExt;
use futures::future::try_join_all;

use crate::Role;
use crate::model::{Choice, Model, Token};
use crate::pages::{PAGE_TOKENS, POOL_PAGES};
use crate::protocol::{GENERATE, RETURNS, Return};

/// The length of each prompt. The first fills the pool, so none of the others can be served without its pages.
const PROMPTS: [usize; 6] = [POOL_PAGES * PAGE_TOKENS, 40, 75, 1, 90, 33];
const NEW_TOKENS: usize = 24;

pub async fn run() -> Result<()> {
    let scheduler = Scheduler::new()?;
    let mut random = fastrand::Rng::with_seed(1);
    let prompts = PROMPTS.map(|len| (0..len).map(|_| random.u8(..)).collect::<Vec<Token>>());

    let prefill = Service::start(&scheduler, "prefill", Role::Prefill).await?;
    let decode = |killed_after| Role::Decode { prefill: prefill.address.clone(), killed_after };
    let mut returns = prefill.client.stream(RETURNS, &());
    let mut next_return = async || returns.try_next().await?.context("the prefill service has stopped");
    next_return().await?;

    let doomed = Service::start(&scheduler, "decode", decode(Some(POOL_PAGES / 2))).await?;
    let Err(cause) = generate(&doomed.client, &prompts[0]).await else { bail!("the decoder lived") };
    doomed.process.killed()?;
    println!("the decoder was killed after {} of {POOL_PAGES} pages: {cause}", POOL_PAGES / 2);
    let Return { pages, trouble, free } = next_return().await?;
    ensure!(free == POOL_PAGES, "only {free} pages are free");
    println!("pages {pages:?} came back: {}", trouble.context("it finished with them")?);

    // The request that failed goes last, by when the others have overwritten what its pages held.
    let decoder = Service::start(&scheduler, "decode", decode(None)).await?;
    let model = Model::new();
    let check = async |prompt: &Vec<Token>| {
        let (tokens, expected) = (generate(&decoder.client, prompt).await?, generate_here(&model, prompt));
        ensure!(tokens == expected, "the services gave {tokens:?}, and one process gives {expected:?}");
        Ok(())
    };
    try_join_all(prompts[1..].iter().map(&check)).await?;
    check(&prompts[0]).await?;

    for _ in &prompts {
        let Return { pages, trouble, .. } = next_return().await?;
        ensure!(trouble.is_none(), "pages {pages:?} were not given back: {trouble:?}");
        println!("pages {pages:?} were used again, and given back");
    }
    println!("{} requests gave the tokens and logits that one process gives", prompts.len());
    Ok(())
}

struct Service {
    client: Client,
    process: Process,
    address: Address,
}

impl Service {
    async fn start(scheduler: &Scheduler, name: &str, role: Role) -> Result<Self> {
        let (process, line) = scheduler.start_and_listen(&role)?;
        let (address, place) = line.split_once(' ').context("it gave no address")?;
        println!("{name} serves at {address}, with its cache in {place}");
        let client = scheduler.settings().dial(address).await?.client();
        Ok(Self { client, process, address: address.parse()? })
    }
}

async fn generate(decoder: &Client, prompt: &[Token]) -> fanfold::Result<Vec<Choice>> {
    decoder.stream(GENERATE, &(prompt.to_vec(), NEW_TOKENS)).try_collect().await
}

fn generate_here(model: &Model, prompt: &[Token]) -> Vec<Choice> {
    let (mut cache, first) = model.prefill(prompt);
    std::iter::successors(Some(first), |last| Some(model.advance(&mut cache, last.token)))
        .take(NEW_TOKENS)
        .collect()
}
