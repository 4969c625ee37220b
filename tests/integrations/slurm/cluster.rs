//! A Slurm cluster in this thread's own network and mount namespaces, set up as the guide says.

use std::process::{Child, Command, Stdio};

use nix::sched::CloneFlags;

use crate::support::*;

const REPOSITORY: &str = env!("CARGO_MANIFEST_DIR");
const GUIDE: &str = include_str!("../../../integrations/slurm/README.md");
const OPERATIONS: &str = include_str!("../../../docs/operations.md");
pub const USER: User = User::ALICE;

const SETTINGS: &str = "ClusterName=test
SlurmctldHost=localhost
SlurmUser=root
StateSaveLocation=/run/slurm
SlurmdSpoolDir=/run/slurm/%n
SlurmdPidFile=/run/slurm/%n.pid
ProctrackType=proctrack/linuxproc
# All ids, and so all working directories, have the same length.
FirstJobId=100
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1,bf_interval=1
# A requeued job waits this long.
AuthInfo=cred_expire=10
KillWait=2
HealthCheckProgram=/etc/slurm/health-check
HealthCheckInterval=2
NodeName=n[0-1] NodeHostname=localhost NodeAddr=127.0.0.1 Port=[7000-7001] CPUs=4
PartitionName=all Nodes=ALL Default=YES
";

pub struct Cluster {
    daemons: Vec<Child>,
    /// Those of Slurm's `n0` and `n1`, to each of which its own is `/run/sidefs`.
    pub nodes: [Node; 2],
    /// The submit host, which has a node too.
    pub login: Node,
    pub origin: Origin,
}

impl Cluster {
    /// It is off at first, since its trial tasks would show among the containers and resources that tests count.
    pub fn enable_health_check(&self) {
        self.login.write("slurm/health-check", example(OPERATIONS, "HealthCheckProgram"));
    }

    /// Has Slurm run `command`, in which `$hook` is the hook of this name, in place of that hook.
    pub fn wrap_hook(&self, name: &str, command: &str) {
        self.login.sh(&format!("install {REPOSITORY}/integrations/slurm/{name} slurm/real-{name}")).ok();
        self.login.write(&format!("slurm/{name}"), format!("#!/bin/sh\nhook=/etc/slurm/real-{name}\n{command}\n"));
    }

    pub fn start() -> Option<Self> {
        if !needs_root() || !needs(&["/usr/sbin/slurmctld", "/usr/sbin/slurmd", "sbatch", "munge", "ip"]) {
            return None;
        }
        private_mounts_with_fuse();
        nix::sched::unshare(CloneFlags::CLONE_NEWNET).unwrap();
        // Slurm looks addresses up with AI_ADDRCONFIG, which finds none on a host that has only 127.0.0.1.
        shell("ip link set lo up; ip address add 127.0.0.2/8 dev lo").ok();
        let (nodes, login) = ([Node::start(), Node::start()], Node::start());
        let hooks = example(GUIDE, "TaskProlog=").replace("/usr/lib/sidefs/slurm", "/etc/slurm");
        login.write("slurm/slurm.conf", format!("{SETTINGS}{hooks}"));
        login.write("slurm/health-check", "#!/bin/sh\n");
        let install = format!(
            "install {REPOSITORY}/integrations/slurm/{{task-prolog,epilog}} slurm; chmod +x slurm/health-check
            mount --bind slurm /etc/slurm; mount --bind bin /usr/local/bin
            mount -t tmpfs -o mode=755 tmpfs /run; mkdir /run/{{munge,slurm,sidefs}}
            (umask 077; head -c 128 /dev/urandom > munge.key)"
        );
        login.sh(&install).ok();

        let mut cluster = Self { daemons: Vec::new(), nodes, login, origin: Origin::start() };
        cluster.launch("munged", "munged --foreground --force --key-file $PWD/munge.key --seed-file /run/munge/seed");
        eventually("munged answers", || shell("munge --no-input").run().code == 0);
        cluster.launch("slurmctld", "slurmctld -D");
        for index in 0..cluster.nodes.len() {
            let mount = cluster.nodes[index].path("mnt");
            let script = format!("mount --rbind {} /run/sidefs; slurmd -D -N n{index}", mount.display());
            cluster.launch(&format!("n{index}"), &script);
        }
        eventually("both nodes are idle", || cluster.node_states() == "idle idle");
        Some(cluster)
    }

    /// In a process namespace, so that nothing that the daemon starts outlives it.
    fn launch(&mut self, name: &str, script: &str) {
        let unshare = "setpriv --pdeathsig KILL unshare --pid --mount-proc --kill-child";
        let mut daemon =
            self.login.sh(&format!("PATH+=:/usr/sbin; exec {unshare} bash -ec '{script}; exit' > {name}.log 2>&1"));
        self.daemons.push(daemon.stdin(Stdio::null()).spawn().unwrap());
    }

    pub fn node_states(&self) -> String {
        self.login.sh("sinfo --noheader --Node --format %T | xargs").run().stdout.trim().to_owned()
    }

    /// A script of the user's on the submit host.
    pub fn sh(&self, script: &str) -> Command {
        let mut command = self.login.sh_as(USER, "timeout 100 bash -euo pipefail -c \"$0\"");
        command.arg(script);
        command
    }

    /// As [`Self::sh`], with the manifest of `resources` exported.
    pub fn with(&self, resources: &str, script: &str) -> Command {
        self.sh(&format!("SIDEFS_MANIFEST=$(sidefs manifest {resources}); export SIDEFS_MANIFEST\n{script}"))
    }

    /// Waits for the last epilog, after which no node may be drained.
    #[track_caller]
    pub fn settle(&self) {
        eventually("the queue is empty", || self.login.sh("squeue --noheader").ok().is_empty());
        eventually("both nodes are idle", || self.node_states() == "idle idle");
    }

    #[track_caller]
    pub fn assert_released(&self) {
        self.settle();
        for node in &self.nodes {
            assert_eq!(node.containers().len(), 0, "{:?}", node.containers());
            let resources = node.resources();
            assert!(resources.iter().all(|it| it["references"] == 0 && it["app"].is_null()), "{resources:?}");
        }
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        for daemon in &mut self.daemons {
            let _ = (daemon.kill(), daemon.wait());
        }
        if std::thread::panicking() {
            eprintln!("{}", self.login.sh("tail -n 8 n?.log slurmctld.log home-*/*.out").run().stdout);
        }
    }
}
