//! The variables through which launchers tell a process its place, and which job it is part of.

use std::os::unix::process::parent_id;

use super::address::{HostPort, Rendezvous};
use super::settings::Environment;

/// The port of a rendezvous on a pod, which has all the ports to itself.
const POD_PORT: u16 = 7411;

/// The names of one launcher's variables.
pub(super) struct Launcher {
    /// Set only in processes that this launcher started.
    marker: &'static str,
    pub rank: &'static str,
    pub world: Option<&'static str>,
    pub local_rank: Option<&'static str>,
    /// Together these tell one job from another, and are the same on all of its hosts.
    job: &'static [&'static str],
    /// Where a world of this size can meet with no setting, given the values of `job`.
    rendezvous: fn(&Environment, usize, String) -> Option<Rendezvous>,
}

impl Launcher {
    const fn new(rank: &'static str, world: Option<&'static str>, local_rank: Option<&'static str>) -> Self {
        Self { marker: rank, rank, world, local_rank, job: &[], rendezvous: |_, _, _| None }
    }

    /// The launcher that started this process. Launchers nest, and the innermost one counts.
    pub fn detect(environment: &Environment) -> Option<&'static Self> {
        INNERMOST_FIRST.iter().find(|launcher| environment.raw(launcher.marker).is_some())
    }

    /// The launchers that started this process as `rank` of `world`, innermost first. There are two when
    /// srun also sets MPICH's variables.
    pub fn agreeing(
        environment: &Environment,
        rank: usize,
        world: usize,
    ) -> impl Iterator<Item = &'static Self> {
        INNERMOST_FIRST.iter().filter(move |launcher| {
            environment.is(launcher.rank, rank)
                && launcher.world.is_some_and(|name| environment.is(name, world))
        })
    }

    /// What tells this job from others, if the launcher says.
    pub fn job(&self, environment: &Environment) -> Option<String> {
        let values: Vec<_> = self.job.iter().filter_map(|name| environment.raw(name)).collect();
        (!values.is_empty()).then(|| format!("{} {values:?}", self.rank))
    }

    pub fn rendezvous(&self, environment: &Environment, world: usize) -> Option<Rendezvous> {
        (self.rendezvous)(environment, world, self.job(environment).unwrap_or_default())
    }
}

pub(crate) fn is_under_a_launcher() -> bool {
    Launcher::detect(&Environment::of_process()).is_some()
}

static INNERMOST_FIRST: [Launcher; 6] = [
    // torchrun. The run id may be "none", but no two agents on a host hold one port.
    Launcher {
        job: &["TORCHELASTIC_RUN_ID", "MASTER_ADDR", "MASTER_PORT"],
        rendezvous: |environment, world, job| local_if(environment.is("LOCAL_WORLD_SIZE", world), job),
        ..Launcher::new("RANK", Some("WORLD_SIZE"), Some("LOCAL_RANK"))
    },
    // Open MPI. Version 4's namespace has only 16 bits, so the daemon's folder goes with it.
    Launcher {
        job: &["PMIX_NAMESPACE"],
        rendezvous: |environment, world, job| {
            let job = format!("{job} {:?}", environment.raw("PMIX_SERVER_TMPDIR")?);
            local_if(environment.is("OMPI_COMM_WORLD_LOCAL_SIZE", world), job)
        },
        ..Launcher::new(
            "OMPI_COMM_WORLD_RANK",
            Some("OMPI_COMM_WORLD_SIZE"),
            Some("OMPI_COMM_WORLD_LOCAL_RANK"),
        )
    },
    // MPICH and Intel MPI. No variable names the job, but each job has its own proxy on a host.
    Launcher {
        rendezvous: |environment, world, _| {
            local_if(environment.is("MPI_LOCALNRANKS", world), ancestor("hydra_pmi_proxy")?)
        },
        ..Launcher::new("PMI_RANK", Some("PMI_SIZE"), Some("MPI_LOCALRANKID"))
    },
    // srun. A batch script has SLURM_PROCID too, but no peers, so go by the step.
    Launcher {
        marker: "SLURM_STEP_NUM_TASKS",
        job: &["SLURM_CLUSTER_NAME", "SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT"],
        rendezvous: |environment, _, job| local_if(environment.is("SLURM_STEP_NUM_NODES", 1), job),
        ..Launcher::new("SLURM_PROCID", Some("SLURM_STEP_NUM_TASKS"), Some("SLURM_LOCALID"))
    },
    // Kubernetes LeaderWorkerSet
    Launcher {
        job: &["LWS_LEADER_ADDRESS"],
        rendezvous: |environment, _, _| {
            let host = environment.raw("LWS_LEADER_ADDRESS")?.to_str()?.trim().parse().ok()?;
            Some(Rendezvous::Tcp(HostPort { host, port: POD_PORT }))
        },
        ..Launcher::new("LWS_WORKER_INDEX", Some("LWS_GROUP_SIZE"), None)
    },
    // Kubernetes indexed Job
    Launcher::new("JOB_COMPLETION_INDEX", None, None),
];

fn local_if(all_ranks_are_here: bool, job: String) -> Option<Rendezvous> {
    (all_ranks_are_here && !job.is_empty()).then_some(Rendezvous::Local(job))
}

/// The id and start time of the nearest ancestor that runs `program`. Scripts may lie in between.
fn ancestor(program: &str) -> Option<String> {
    let mut process = parent_id().to_string();
    // The first process has parent 0, which has no entry.
    loop {
        let stat = std::fs::read(format!("/proc/{process}/stat")).ok()?;
        let stat = String::from_utf8_lossy(&stat);
        let (name, fields) = stat.split_once('(')?.1.rsplit_once(')')?;
        // These start at the third in proc(5), where the parent is the 4th and the start time the 22nd.
        let fields: Vec<_> = fields.split_whitespace().collect();
        if name == program {
            return Some(format!("{program} {process} {}", fields.get(19)?));
        }
        process = fields.get(1)?.to_string();
    }
}
