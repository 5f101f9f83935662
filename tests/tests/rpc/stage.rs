//! Servers and clients as processes: each is this program again, running only the test that started it.

use std::time::Duration;

use fanfold::rpc::{Client, Router};
use fanfold::{Builder, Encryption, Peer};
use fanfold_tests::processes::{Process, SECRET, wait_until};
use fanfold_tests::ranks::{TIMEOUT, network, run, transports};
use fanfold_tests::rerun::this_test;

use crate::service::{self, RUNNING};

const ROLE: &str = "FANFOLD_TEST_ROLE";
const READY: &str = "ready: ";

/// Each transport, and then the network's with encryption.
pub fn links() -> Vec<&'static str> {
    [transports(), vec!["tls"]].concat()
}

pub fn settings(link: &str) -> Builder {
    let builder = Builder::default().secret(SECRET).timeout(TIMEOUT);
    match link {
        "tls" => builder.transports(network()).encryption(Encryption::Always),
        _ => builder.transports(link),
    }
}

/// A client of `router`, which a task of this runtime serves.
pub async fn client_of(link: &str, router: Router) -> Client {
    let endpoint = settings(link).bind("127.0.0.1:0").await.unwrap();
    tokio::spawn(router.serve(&endpoint));
    settings(link).dial(endpoint.address()).await.unwrap().client()
}

/// Starts a process in `role`, and returns it with what it said once it was ready.
fn cast(role: [&str; 3]) -> (Process, String) {
    let (process, mut said) = (Process::start(this_test().env(ROLE, role.join(" "))), None);
    wait_until("a process was ready", || {
        let output = process.output();
        said = output.split_once(READY).and_then(|(_, rest)| Some(rest.split_once('\n')?.0.to_owned()));
        said.is_some()
    });
    (process, said.unwrap())
}

/// In a process that has been cast, plays its role until it is killed.
pub fn play_role() {
    let Ok(role) = std::env::var(ROLE) else { return };
    let [role, link, address] = role.split(' ').collect::<Vec<_>>()[..] else { panic!("{role}") };
    if let Some(habit) = role.strip_prefix("client-") {
        run(async {
            let _calls = service::call_as(habit, &settings(link).dial(address).await.unwrap().client()).await;
            println!("{READY}");
            std::future::pending().await
        })
    }
    let endpoint = settings(link).bind(address).wait().unwrap();
    println!("{READY}{}", endpoint.address());
    let serving = service::router().serve(endpoint);
    let outcome = match role {
        "wait" => serving.wait(),
        "thread" => run(serving),
        _ => tokio::runtime::Runtime::new().unwrap().block_on(serving),
    };
    panic!("it stopped serving: {outcome:?}");
}

/// A process that serves [`service::router`].
pub struct Server {
    pub process: Process,
    pub address: String,
    pub link: &'static str,
}

impl Server {
    pub fn start(link: &'static str, manner: &str, place: &str) -> Self {
        let (process, address) = cast([manner, link, place]);
        Self { process, address, link }
    }

    pub async fn connect(&self) -> Peer {
        settings(self.link).dial(&self.address).await.unwrap()
    }

    /// Starts a process that has made the calls of [`service::call_as`].
    pub fn client_process(&self, habit: &str) -> Process {
        cast([&format!("client-{habit}"), self.link, &self.address]).0
    }

    pub fn peak_resident_mib(&self) -> usize {
        self.status_mib("VmHWM:")
    }

    pub fn status_mib(&self, field: &str) -> usize {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.process.id())).unwrap();
        let line = status.lines().find_map(|line| line.strip_prefix(field)).unwrap();
        line.trim_end_matches("kB").trim().parse::<usize>().unwrap() >> 10
    }
}

/// Runs `test` with a client of a fresh server, on each link and in each way to run one.
pub fn with_servers(test: impl AsyncFn(Client, &Server)) {
    play_role();
    let near = transports()[0];
    for (link, manner) in [(near, "threads"), (near, "wait"), (network(), "thread"), ("tls", "threads")] {
        println!("{link}, {manner}");
        let server = Server::start(link, manner, "127.0.0.1:0");
        run(async { test(server.connect().await.client(), &server).await });
    }
}

/// Returns once exactly `count` of the server's watched handlers exist.
pub async fn until_running(client: &Client, count: usize) {
    while client.call(RUNNING, &()).await.unwrap() != count {
        tokio::time::sleep(Duration::from_millis(1)).await;
    }
}
