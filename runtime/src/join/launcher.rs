//! The variables through which launchers tell a process its place.

use super::settings::Environment;

/// The names of one launcher's variables.
pub(super) struct Launcher {
    /// Set only in processes that this launcher started.
    marker: &'static str,
    pub rank: &'static str,
    pub world: Option<&'static str>,
    pub local_rank: Option<&'static str>,
}

impl Launcher {
    const fn new(rank: &'static str, world: Option<&'static str>, local_rank: Option<&'static str>) -> Self {
        Self { marker: rank, rank, world, local_rank }
    }

    /// The launcher that started this process. Launchers nest, and the innermost one counts.
    pub fn detect(environment: &Environment) -> Option<&'static Self> {
        INNERMOST_FIRST.iter().find(|launcher| environment.raw(launcher.marker).is_some())
    }
}

static INNERMOST_FIRST: [Launcher; 6] = [
    // torchrun
    Launcher::new("RANK", Some("WORLD_SIZE"), Some("LOCAL_RANK")),
    // Open MPI
    Launcher::new("OMPI_COMM_WORLD_RANK", Some("OMPI_COMM_WORLD_SIZE"), Some("OMPI_COMM_WORLD_LOCAL_RANK")),
    // MPICH and Intel MPI
    Launcher::new("PMI_RANK", Some("PMI_SIZE"), Some("MPI_LOCALRANKID")),
    // srun. A batch script has SLURM_PROCID too, but no peers, so go by the step.
    Launcher {
        marker: "SLURM_STEP_NUM_TASKS",
        ..Launcher::new("SLURM_PROCID", Some("SLURM_STEP_NUM_TASKS"), Some("SLURM_LOCALID"))
    },
    // Kubernetes LeaderWorkerSet
    Launcher::new("LWS_WORKER_INDEX", Some("LWS_GROUP_SIZE"), None),
    // Kubernetes indexed Job
    Launcher::new("JOB_COMPLETION_INDEX", None, None),
];
