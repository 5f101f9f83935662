//! Measures whole jobs of real processes, for the figures that `fanfold bench` does not give.
//!
//!     cargo bench -p fanfold-tests --bench scenarios [-- NAME...]
//!
//! Without names it runs all but `hosts`, which needs root and iproute2.

mod growth;
mod hosts;
mod ranks;

use std::env;
use std::process::Command;
use std::time::Instant;

use fanfold_tests::processes::{all_succeed, place, start_all};
use fanfold_tests::ranks::TRANSPORTS;

fn main() {
    let names: Vec<_> = env::args().skip(1).filter(|argument| !argument.starts_with("--")).collect();
    if env::var_os("FANFOLD_RANK").is_some() {
        return ranks::run(&names[0]);
    }
    let all = ["overtaking", "lanes", "memory", "waiting", "joining", "growth"].map(String::from);
    for name in if names.is_empty() { &all[..] } else { &names } {
        match name.as_str() {
            "hosts" => hosts::measure(),
            "growth" => TRANSPORTS.into_iter().for_each(growth::measure),
            "joining" => {
                let start = Instant::now();
                on_this_host(name, 64, "shm");
                println!("joining: 64 processes start, join, reduce and end in {:.2?}", start.elapsed());
            }
            _ => TRANSPORTS
                .iter()
                .for_each(|transport| print!("{transport}: {}", on_this_host(name, 2, transport))),
        }
    }
}

/// What rank 0 printed.
fn on_this_host(scenario: &str, world: usize, transport: &str) -> String {
    let folder = tempfile::tempdir().unwrap();
    let rank = |rank| {
        let mut command = Command::new(env::current_exe().unwrap());
        command.arg(scenario).env("FANFOLD_TRANSPORTS", transport);
        place(command, rank, world, &format!("file://{}", folder.path().display()))
    };
    all_succeed(start_all((0..world).map(rank))).swap_remove(0)
}
