//! The manifests in `deploy/`. There is no cluster: pods are hosts that have the variables and the names
//! that Kubernetes documents.

use yaml_rust2::{Yaml, YamlLoader};

use super::*;

fn object(manifest: &str, kind: &str) -> Yaml {
    let objects = YamlLoader::load_from_str(manifest).unwrap();
    objects.into_iter().find(|object| object["kind"].as_str() == Some(kind)).unwrap()
}

/// Runs `pods` of `template`, with the variables that it sets and those that `controller` adds. Only the
/// declared port is open, and the first pod's `name` resolves late.
fn run(template: &Yaml, pods: usize, name: &str, controller: impl Fn(usize) -> Vec<(&'static str, String)>) {
    let container = &template["spec"]["containers"][0];
    let port = container["ports"][0]["containerPort"].as_i64().unwrap();
    let switch = Switch::new();
    let hosts = switch.hosts(pods);
    let start = |(index, host): (usize, &Host)| {
        host.drop_incoming(&format!("tcp flags == syn tcp dport != {port}"));
        let mut command = host.command(RANK);
        for variable in container["env"].as_vec().unwrap() {
            let secret = || variable["valueFrom"]["secretKeyRef"]["key"].as_str().unwrap();
            command
                .env(variable["name"].as_str().unwrap(), variable["value"].as_str().unwrap_or_else(secret));
        }
        Process::start(command.envs(controller(index)).env("HOME", "/nonexistent"))
    };
    let ranks: Vec<_> = hosts.iter().enumerate().map(start).collect();
    wait_until("rank 0 listened", || !hosts[0].run("ss -Htl").is_empty());
    hosts[1..].iter().for_each(|host| host.set_names(&format!("10.1.0.1 {name}")));
    for (index, output) in all_succeed(ranks).iter().enumerate() {
        assert!(output.starts_with(&format!("rank {index} of {pods},")), "{output}");
    }
}

#[test]
#[ignore = "run by tests/system/run"]
fn an_indexed_job() {
    let manifest = include_str!("../../deploy/indexed-job.yaml");
    let (job, service) = (object(manifest, "Job"), object(manifest, "Service"));
    let (name, template) = (job["metadata"]["name"].as_str().unwrap(), &job["spec"]["template"]);
    assert_eq!(job["spec"]["parallelism"], job["spec"]["completions"]);
    assert_eq!(template["spec"]["subdomain"], service["metadata"]["name"]);
    assert_eq!(service["spec"]["selector"]["batch.kubernetes.io/job-name"].as_str(), Some(name));
    let first = format!("{name}-0.{}", service["metadata"]["name"].as_str().unwrap());
    let pods = job["spec"]["completions"].as_i64().unwrap() as usize;
    run(template, pods, &first, |index| vec![("JOB_COMPLETION_INDEX", index.to_string())]);
}

#[test]
#[ignore = "run by tests/system/run"]
fn a_leader_worker_set() {
    let set = object(include_str!("../../deploy/leader-worker-set.yaml"), "LeaderWorkerSet");
    let (name, group) = (set["metadata"]["name"].as_str().unwrap(), &set["spec"]["leaderWorkerTemplate"]);
    let (leader, pods) = (format!("{name}-0.{name}.default"), group["size"].as_i64().unwrap() as usize);
    run(&group["workerTemplate"], pods, &leader, |index| {
        let place =
            [("LWS_WORKER_INDEX", index), ("LWS_GROUP_SIZE", pods)].map(|(name, n)| (name, n.to_string()));
        [&place[..], &[("LWS_LEADER_ADDRESS", leader.clone())]].concat()
    });
}
