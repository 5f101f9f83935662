//! All-reduce between hosts, which are network namespaces on links of 1 Gbit/s.

use std::env;
use std::io::{self, Read};
use std::net::{TcpListener, TcpStream};
use std::time::Instant;

use fanfold_tests::hosts::{Host, Switch};
use fanfold_tests::processes::{all_succeed, place, start_all, wait_until};

pub const BYTES: usize = 64 << 20;
pub const CALLS: usize = 5;
const FIRST_HOST: &str = "10.1.0.1:7411";

pub fn measure() {
    let switch = Switch::new();
    let hosts = switch.hosts(4);
    hosts.iter().for_each(|host| host.limit("1gbit"));

    let rate = BYTES as f64 / seconds("stream", &hosts[..2], 1);
    let bus = 2.0 * 3.0 / 4.0 * BYTES as f64 / seconds("bulk", &hosts, 1);
    let (share, rate, bus) = (100.0 * bus / rate, rate / 1e6, bus / 1e6);
    println!("4 hosts: bus bandwidth {bus:.1} MB/s, {share:.1}% of one plain TCP stream's {rate:.1} MB/s");

    let sent =
        || -> f64 { hosts[0].run("cat /sys/class/net/eth0/statistics/tx_bytes").trim().parse().unwrap() };
    let before = sent();
    seconds("bulk", &hosts[..2], 2);
    let times_least = (sent() - before) / (CALLS * BYTES) as f64;
    println!("2 hosts of 2 ranks: a host sends {times_least:.3} times the least it could, headers included");
}

/// Runs a scenario with so many ranks on each host, and returns the number that rank 0 prints.
fn seconds(scenario: &str, hosts: &[Host], each: usize) -> f64 {
    let world = hosts.len() * each;
    let rank = |rank: usize| {
        let mut command = hosts[rank / each].command(env::current_exe().unwrap());
        command.arg(scenario);
        place(command, rank, world, &format!("tcp://{FIRST_HOST}"))
    };
    all_succeed(start_all((0..world).map(rank)))[0].trim().parse().unwrap()
}

/// Rank 1 writes to a plain socket, and rank 0 prints the seconds that [`BYTES`] take once under way.
pub fn stream() {
    let bytes = BYTES as u64;
    if env::var("FANFOLD_RANK").unwrap() == "0" {
        let (socket, _) = TcpListener::bind(FIRST_HOST).unwrap().accept().unwrap();
        let read = || assert_eq!(io::copy(&mut (&socket).take(bytes), &mut io::sink()).unwrap(), bytes);
        read();
        let start = Instant::now();
        read();
        println!("{}", start.elapsed().as_secs_f64());
    } else {
        let mut socket = None;
        wait_until("rank 0 listened", || socket.insert(TcpStream::connect(FIRST_HOST)).is_ok());
        io::copy(&mut io::repeat(0).take(2 * bytes), &mut socket.unwrap().unwrap()).unwrap();
    }
}
