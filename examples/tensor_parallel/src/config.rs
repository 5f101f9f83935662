//! A model's `config.json`, and the part of the model that each rank holds.

use std::f32::consts::TAU;
use std::ops::Range;

use anyhow::{Result, ensure};
use serde::Deserialize;

#[derive(Deserialize)]
pub struct Config {
    pub hidden_size: usize,
    pub intermediate_size: usize,
    pub num_hidden_layers: usize,
    pub vocab_size: usize,
    pub max_position_embeddings: usize,
    pub rms_norm_eps: f32,
    #[serde(default)]
    pub tie_word_embeddings: bool,
    num_attention_heads: usize,
    num_key_value_heads: Option<usize>,
    head_dim: Option<usize>,
    rope_theta: Option<f32>,
    /// Transformers 5 renamed it, and moved `rope_theta` into it.
    #[serde(alias = "rope_parameters")]
    rope_scaling: Option<Rope>,
    eos_token_id: Option<Tokens>,
    #[serde(default)]
    attention_bias: bool,
    #[serde(default)]
    mlp_bias: bool,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Tokens {
    One(u32),
    Several(Vec<u32>),
}

#[derive(Deserialize)]
struct Rope {
    rope_theta: Option<f32>,
    #[serde(flatten)]
    scaling: Scaling,
}

#[derive(Deserialize)]
#[serde(tag = "rope_type", rename_all = "lowercase")]
enum Scaling {
    Default,
    Llama3 { factor: f32, low_freq_factor: f32, high_freq_factor: f32, original_max_position_embeddings: f32 },
}

impl Config {
    pub fn parse(text: &str) -> Result<Self> {
        let json: serde_json::Value = serde_json::from_str(text)?;
        ensure!(json["model_type"] == "llama", "the model's type is {}, not \"llama\"", json["model_type"]);
        let config = Self::deserialize(json)?;
        ensure!(!config.attention_bias && !config.mlp_bias, "layers with biases are not supported");
        ensure!(config.groups() > 0 && config.num_attention_heads > 0, "the model has no attention heads");
        Ok(config)
    }

    /// A group is one key and value head, with the query heads that share it.
    pub fn groups(&self) -> usize {
        self.num_key_value_heads.unwrap_or(self.num_attention_heads)
    }

    pub fn queries_per_group(&self) -> usize {
        self.num_attention_heads / self.groups()
    }

    pub fn head_size(&self) -> usize {
        self.head_dim.unwrap_or(self.hidden_size / self.num_attention_heads)
    }

    pub fn ends_text(&self, token: u32) -> bool {
        match &self.eos_token_id {
            Some(Tokens::One(end)) => token == *end,
            Some(Tokens::Several(ends)) => ends.contains(&token),
            None => false,
        }
    }

    /// The angle that each pair of a head's elements turns by, from one position to the next.
    pub fn rotations(&self) -> Vec<f32> {
        let rope = self.rope_scaling.as_ref();
        let theta = self.rope_theta.or(rope.and_then(|rope| rope.rope_theta)).unwrap_or(10_000.0);
        let pairs = self.head_size() / 2;
        let plain = (0..pairs).map(|pair| theta.powf(-(pair as f32) / pairs as f32));
        let scaled = plain.map(|angle| match rope.map(|rope| &rope.scaling) {
            Some(&Scaling::Llama3 {
                factor,
                low_freq_factor: low,
                high_freq_factor: high,
                original_max_position_embeddings: positions,
            }) => {
                let kept = ((positions * angle / TAU - low) / (high - low)).clamp(0.0, 1.0);
                angle * (kept + (1.0 - kept) / factor)
            }
            _ => angle,
        });
        scaled.collect()
    }
}

/// A rank's share of `count` things. Shares differ by at most one.
pub fn share(count: usize, rank: usize, world: usize) -> Range<usize> {
    count * rank / world..count * (rank + 1) / world
}
