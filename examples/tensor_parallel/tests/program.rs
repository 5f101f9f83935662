//! Runs the program on a small model of seeded random weights.

use std::fs;
use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Command, Output, Stdio};
use std::time::{Duration, Instant};

use fanfold::storage::Save;
use fanfold_examples::Process;
use futures::future::join_all;
use reqwest::{Client, Response, StatusCode};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};
use tempfile::TempDir;

const WORDS: usize = 50;
/// More tokens than a test waits for.
const ENDLESS: usize = 50_000;

/// Three groups of two heads, and sizes that no number of ranks divides evenly.
fn small_model() -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    let write = |name, json: Value| fs::write(folder.path().join(name), json.to_string()).unwrap();
    let (hidden, keys, units) = (24, 12, 37);
    let config = json!({
        "model_type": "llama", "hidden_size": hidden, "intermediate_size": units, "num_hidden_layers": 2,
        "vocab_size": WORDS, "max_position_embeddings": 2 * ENDLESS, "rms_norm_eps": 1e-5,
        "num_attention_heads": 6, "num_key_value_heads": 3,
    });
    write("config.json", config);
    let vocab: Value = (0..WORDS).map(|word| (format!("w{word}"), word)).collect();
    let model = json!({ "type": "WordLevel", "vocab": vocab, "unk_token": "w0" });
    write("tokenizer.json", json!({ "pre_tokenizer": { "type": "Whitespace" }, "model": model }));
    write("tokenizer_config.json", json!({}));

    let of_layer = [
        ("input_layernorm", vec![hidden]),
        ("self_attn.q_proj", vec![hidden, hidden]),
        ("self_attn.k_proj", vec![keys, hidden]),
        ("self_attn.v_proj", vec![keys, hidden]),
        ("self_attn.o_proj", vec![hidden, hidden]),
        ("post_attention_layernorm", vec![hidden]),
        ("mlp.gate_proj", vec![units, hidden]),
        ("mlp.up_proj", vec![units, hidden]),
        ("mlp.down_proj", vec![hidden, units]),
    ];
    let mut shapes = vec![("model.norm".to_owned(), vec![hidden])];
    shapes.extend(["model.embed_tokens", "lm_head"].map(|name| (name.into(), vec![WORDS, hidden])));
    for layer in 0..2 {
        shapes.extend(of_layer.clone().map(|(part, shape)| (format!("model.layers.{layer}.{part}"), shape)));
    }
    let mut random = fastrand::Rng::with_seed(1);
    let mut values =
        |shape: &[usize]| (0..shape.iter().product()).map(|_| 4.0 * random.f32() - 2.0).collect();
    let weights: Vec<Vec<f32>> = shapes.iter().map(|(_, shape)| values(shape)).collect();
    let mut save = Save::new();
    for ((name, shape), values) in shapes.iter().zip(&weights) {
        save.tensor(&format!("{name}.weight"), shape, values);
    }
    save.write(folder.path().join("model.safetensors")).wait().unwrap();
    folder
}

fn program(model: impl AsRef<Path>) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_tensor-parallel"));
    command.arg("--model").arg(model.as_ref());
    command
}

fn answer(Output { status, stdout, stderr }: Output) -> String {
    let stdout = String::from_utf8(stdout).unwrap();
    assert!(status.success() && stdout.contains("the same tokens"), "{}", String::from_utf8_lossy(&stderr));
    stdout.lines().next().unwrap().into()
}

struct Server {
    process: Process,
    url: String,
}

impl Server {
    fn start(model: &TempDir) -> Self {
        let mut command = program(model);
        let mut process =
            Process::start(command.args(["-n", "3", "--serve", "127.0.0.1:0"]).stdout(Stdio::piped()))
                .unwrap();
        let line = BufReader::new(process.0.stdout.take().unwrap()).lines().next().unwrap().unwrap();
        Self { process, url: line.rsplit(' ').next().unwrap().into() }
    }

    async fn post(&self, prompt: &str, tokens: usize) -> Response {
        let client = Client::builder().no_proxy().timeout(Duration::from_secs(60)).build().unwrap();
        client.post(&self.url).json(&json!({ "prompt": prompt, "max_tokens": tokens })).send().await.unwrap()
    }

    async fn events(&self, prompt: &str, tokens: usize) -> String {
        let events = self.post(prompt, tokens).await.text().await.unwrap();
        assert!(events.ends_with(&format!("event: done\ndata: {{\"tokens\":{tokens}}}\n\n")), "{events}");
        events
    }

    fn rank(&self, rank: usize) -> Pid {
        let children =
            fs::read_to_string(format!("/proc/{0}/task/{0}/children", self.process.0.id())).unwrap();
        Pid::from_raw(children.split_whitespace().nth(rank).unwrap().parse().unwrap()).unwrap()
    }
}

fn cpu_ticks(process: Pid) -> u64 {
    let stat = fs::read_to_string(format!("/proc/{}/stat", process.as_raw_nonzero())).unwrap();
    stat.rsplit(") ")
        .next()
        .unwrap()
        .split(' ')
        .skip(11)
        .take(2)
        .map(|ticks| ticks.parse::<u64>().unwrap())
        .sum()
}

#[test]
fn any_number_of_ranks_makes_the_same_text() {
    let model = small_model();
    // The prompt is longer than one piece.
    let prompt = "w3 w41 w7 ".repeat(50);
    let texts = ["1", "2", "3", "5"].map(|ranks| {
        answer(program(&model).args(["-n", ranks, "--tokens", "20", "--prompt", &prompt]).output().unwrap())
    });
    let words: Vec<_> = texts[0].split(' ').collect();
    assert!(words.len() == 20 && words.iter().any(|word| *word != words[0]), "{words:?}");
    assert!(texts.iter().all(|text| *text == texts[0]), "{texts:?}");
}

#[test]
fn a_truncated_model_is_named() {
    let model = small_model();
    let file = fs::File::options().write(true).open(model.path().join("model.safetensors")).unwrap();
    file.set_len(file.metadata().unwrap().len() - 1).unwrap();
    let output = program(&model).output().unwrap();
    assert!(
        !output.status.success() && String::from_utf8_lossy(&output.stderr).contains("model.safetensors")
    );
}

#[tokio::test]
async fn concurrent_requests_get_their_own_answers_while_others_leave() {
    let model = small_model();
    let server = Server::start(&model);
    let prompts = ["w1", "w2 w9", "w30 w31 w32", "w7 w7 w7 w44"];
    let mut alone = Vec::new();
    for prompt in prompts {
        alone.push(server.events(prompt, 20).await);
    }
    assert_ne!(alone[0], alone[1]);

    let leave = async |_| assert!(server.post("w5", ENDLESS).await.chunk().await.unwrap().is_some());
    let (together, _) =
        tokio::join!(join_all(prompts.map(|p| server.events(p, 20))), join_all((0..8).map(leave)));
    assert_eq!(together, alone);

    // No rank goes on with the abandoned requests.
    let (start, ticks) = (Instant::now(), || [0, 1, 2].map(|rank| cpu_ticks(server.rank(rank))));
    let mut before = [0; 3];
    while std::mem::replace(&mut before, ticks()) != before {
        assert!(start.elapsed() < Duration::from_secs(20), "the ranks are still busy");
        tokio::time::sleep(Duration::from_millis(500)).await;
    }
    assert_eq!(server.post("", 5).await.status(), StatusCode::BAD_REQUEST);
    assert_eq!(server.post("w1", usize::MAX).await.status(), StatusCode::BAD_REQUEST);
}

#[tokio::test]
async fn a_dead_rank_is_an_http_error() {
    let model = small_model();
    let server = Server::start(&model);
    let streaming = server.post("w1", ENDLESS).await;
    kill_process(server.rank(2), Signal::KILL).unwrap();
    let events = streaming.text().await.unwrap();
    let last = events.trim_end().rsplit("\n\n").next().unwrap();
    assert!(last.starts_with("event: error") && last.contains("rank 2"), "{last}");

    let refused = server.post("w1", 5).await;
    assert_eq!(refused.status(), StatusCode::SERVICE_UNAVAILABLE);
    assert!(refused.text().await.unwrap().contains("rank 2"));
}

/// The text is what Transformers generates from the same model in f32.
#[test]
#[ignore = "downloads 270 MB, and needs --release"]
fn the_default_model_agrees_with_transformers() {
    let output = program("HuggingFaceTB/SmolLM2-135M-Instruct").args(["--tokens", "24"]).output().unwrap();
    let expected = "A rainbow is formed when sunlight, which is composed of a mixture of water and tiny \
                    particles called particles of dust, dirt";
    assert_eq!(answer(output), expected);
}
