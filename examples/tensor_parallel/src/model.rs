//! One rank's part of a Llama model.
//!
//! Each rank holds some attention groups, some of the feed-forward units and some of the vocabulary.
//! So each half of a layer yields a partial sum, and one all-reduce completes it.

use std::ops::Range;
use std::path::Path;

use anyhow::{Context, Result};
use candle_core::{D, Device, Module, Tensor};
use candle_nn::Linear;
use candle_nn::kv_cache::KvCache;
use candle_nn::ops::{rms_norm, softmax_last_dim};
use candle_nn::rotary_emb::rope;
use fanfold::Communicator;

use crate::config::{Config, share};
use crate::exchange::Exchange;
use crate::weights::Weights;

/// The positions by which a cache grows.
const CACHE_STEP: usize = 256;

pub struct Model {
    pub config: Config,
    pub device: Device,
    vocabulary: Range<usize>,
    embedding: Tensor,
    layers: Vec<Layer>,
    norm: Tensor,
    head: Linear,
    rotations: Tensor,
}

struct Layer {
    /// There may be more ranks than groups.
    attention: Option<Attention>,
    norm: Tensor,
    gate: Linear,
    up: Linear,
    down: Linear,
}

struct Attention {
    norm: Tensor,
    query: Linear,
    key: Linear,
    value: Linear,
    output: Linear,
}

/// What a rank remembers of one text.
pub struct Cache {
    layers: Vec<KvCache>,
    len: usize,
}

/// What all layers need to know of the new tokens' places.
struct Positions {
    cos: Tensor,
    sin: Tensor,
    /// Hides later tokens from earlier ones.
    mask: Tensor,
}

impl Model {
    /// Reads only this rank's share of each matrix.
    pub async fn load(folder: &Path, comm: &Communicator, device: &Device) -> Result<Self> {
        let path = folder.join("config.json");
        let read = || Config::parse(&std::fs::read_to_string(&path)?);
        let config = read().with_context(|| format!("{path:?}"))?;
        let weights = Weights::open(folder, device).await?;
        let own = |count| share(count, comm.rank(), comm.world_size());
        let (vocabulary, units, groups) =
            (own(config.vocab_size), own(config.intermediate_size), own(config.groups()));
        let keys = groups.start * config.head_size()..groups.end * config.head_size();
        let queries = keys.start * config.queries_per_group()..keys.end * config.queries_per_group();

        let mut layers = Vec::new();
        for layer in 0..config.num_hidden_layers {
            let name = |part| format!("model.layers.{layer}.{part}.weight");
            let norm = async |part| weights.load(&name(part), 0, 0..config.hidden_size).await;
            let linear = async |part, dimension, range: &Range<usize>| {
                anyhow::Ok(Linear::new(weights.load(&name(part), dimension, range.clone()).await?, None))
            };
            let attention = match groups.is_empty() {
                true => None,
                false => Some(Attention {
                    norm: norm("input_layernorm").await?,
                    query: linear("self_attn.q_proj", 0, &queries).await?,
                    key: linear("self_attn.k_proj", 0, &keys).await?,
                    value: linear("self_attn.v_proj", 0, &keys).await?,
                    output: linear("self_attn.o_proj", 1, &queries).await?,
                }),
            };
            layers.push(Layer {
                attention,
                norm: norm("post_attention_layernorm").await?,
                gate: linear("mlp.gate_proj", 0, &units).await?,
                up: linear("mlp.up_proj", 0, &units).await?,
                down: linear("mlp.down_proj", 1, &units).await?,
            });
        }
        let embedding = weights.load("model.embed_tokens.weight", 0, vocabulary.clone()).await?;
        let head = match config.tie_word_embeddings {
            true => embedding.clone(),
            false => weights.load("lm_head.weight", 0, vocabulary.clone()).await?,
        };
        Ok(Self {
            norm: weights.load("model.norm.weight", 0, 0..config.hidden_size).await?,
            head: Linear::new(head, None),
            rotations: Tensor::new(config.rotations(), device)?.unsqueeze(0)?,
            device: device.clone(),
            config,
            vocabulary,
            embedding,
            layers,
        })
    }

    pub fn cache(&self) -> Cache {
        Cache { layers: self.layers.iter().map(|_| KvCache::new(1, CACHE_STEP)).collect(), len: 0 }
    }

    /// Appends `tokens` to the text, and returns the likeliest next one. Every rank gets the same.
    pub async fn next_token(&self, tokens: &[u32], cache: &mut Cache, ranks: &mut Exchange) -> Result<u32> {
        let positions = self.positions(cache.len, tokens.len())?;
        cache.len += tokens.len();
        let mut x = ranks.sum(self.embed(tokens)?).await?;
        for (layer, cache) in self.layers.iter().zip(&mut cache.layers) {
            let attended = match &layer.attention {
                Some(attention) => self.attend(attention, &x, &positions, cache)?,
                None => x.zeros_like()?,
            };
            x = (x + ranks.sum(attended).await?)?;
            let normed = self.normalise(&x, &layer.norm)?;
            let units = (layer.gate.forward(&normed)?.silu()? * layer.up.forward(&normed)?)?;
            x = (x + ranks.sum(layer.down.forward(&units)?).await?)?;
        }
        let last = self.normalise(&x.narrow(0, tokens.len() - 1, 1)?, &self.norm)?;
        let logits = self.head.forward(&last)?.squeeze(0)?.to_vec1()?;
        ranks.likeliest(&logits, self.vocabulary.start as u32).await
    }

    fn normalise(&self, x: &Tensor, weight: &Tensor) -> Result<Tensor> {
        Ok(rms_norm(x, weight, self.config.rms_norm_eps)?)
    }

    /// Zero for the tokens that another rank holds.
    fn embed(&self, tokens: &[u32]) -> Result<Tensor> {
        let rows = tokens.iter().map(|&token| match self.vocabulary.contains(&(token as usize)) {
            true => self.embedding.get(token as usize - self.vocabulary.start),
            false => Tensor::zeros(self.config.hidden_size, self.embedding.dtype(), &self.device),
        });
        Ok(Tensor::stack(&rows.collect::<Result<Vec<_>, _>>()?, 0)?)
    }

    fn positions(&self, first: usize, count: usize) -> Result<Positions> {
        let end = first + count;
        let places = Tensor::arange(first as f32, end as f32, &self.device)?.unsqueeze(1)?;
        let angles = places.broadcast_mul(&self.rotations)?;
        let row = |place| (0..end).map(move |seen| if seen <= place { 0.0 } else { f32::NEG_INFINITY });
        let mask = Tensor::from_iter((first..end).flat_map(row), &self.device)?.reshape((count, end))?;
        let mask = mask.repeat((self.config.queries_per_group(), 1))?;
        Ok(Positions { cos: angles.cos()?, sin: angles.sin()?, mask })
    }

    fn attend(&self, weights: &Attention, x: &Tensor, at: &Positions, cache: &mut KvCache) -> Result<Tensor> {
        let (x, count, size) = (self.normalise(x, &weights.norm)?, x.dim(0)?, self.config.head_size());
        let heads =
            |linear: &Linear| linear.forward(&x)?.reshape((count, (), size))?.transpose(0, 1)?.contiguous();
        let rotated = |linear| rope(&heads(linear)?.unsqueeze(0)?, &at.cos, &at.sin)?.squeeze(0);
        let (keys, values) = cache.append(&rotated(&weights.key)?, &heads(&weights.value)?)?;
        // A group's query heads become rows of one matrix, so its keys need no copies.
        let queries = rotated(&weights.query)?.reshape((keys.dim(0)?, (), size))?;
        let scores = (queries.matmul(&keys.t()?)? / (size as f64).sqrt())?.broadcast_add(&at.mask)?;
        let attended = softmax_last_dim(&scores)?.matmul(&values)?.reshape(((), count, size))?;
        Ok(weights.output.forward(&attended.transpose(0, 1)?.flatten_from(D::Minus2)?)?)
    }
}
