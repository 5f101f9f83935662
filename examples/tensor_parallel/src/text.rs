//! From a user's words to tokens, and back.

use std::fs;
use std::path::Path;

use anyhow::{Context, Error, Result};
use minijinja::{Environment, context};
use serde_json::Value;
use tokenizers::Tokenizer;

pub struct Text {
    tokenizer: Tokenizer,
    settings: Value,
    /// An instruction-tuned model's way of writing a conversation.
    template: Option<String>,
}

impl Text {
    pub fn load(folder: &Path) -> Result<Self> {
        let path = folder.join("tokenizer.json");
        let tokenizer =
            Tokenizer::from_file(&path).map_err(Error::msg).with_context(|| format!("{path:?}"))?;
        let path = folder.join("tokenizer_config.json");
        let read = || anyhow::Ok(serde_json::from_slice::<Value>(&fs::read(&path)?)?);
        let settings = read().with_context(|| format!("{path:?}"))?;
        let template = fs::read_to_string(folder.join("chat_template.jinja")).ok();
        let template = template.or_else(|| settings["chat_template"].as_str().map(String::from));
        Ok(Self { tokenizer, settings, template })
    }

    /// The tokens of a prompt: as a user's message to a chat model, or else as text to continue.
    pub fn encode(&self, prompt: &str) -> Result<Vec<u32>> {
        let special = |name: &str| self.settings[name].as_str().or(self.settings[name]["content"].as_str());
        let mut jinja = Environment::new();
        jinja.set_trim_blocks(true);
        jinja.set_lstrip_blocks(true);
        let chat = context! {
            messages => [context! { role => "user", content => prompt }],
            add_generation_prompt => true,
            bos_token => special("bos_token"),
            eos_token => special("eos_token"),
        };
        let rendered = self.template.as_ref().map(|template| jinja.render_str(template, chat)).transpose()?;
        let encoding = self.tokenizer.encode(rendered.as_deref().unwrap_or(prompt), rendered.is_none());
        Ok(encoding.map_err(Error::msg)?.get_ids().to_vec())
    }

    /// Turns each token into the text that it completes, which is empty within a character.
    pub fn decoder(&self) -> impl FnMut(u32) -> Result<String> {
        let mut stream = self.tokenizer.decode_stream(true);
        move |token| Ok(stream.step(token).map_err(Error::msg)?.unwrap_or_default())
    }
}
