//! The command line, as it is typed.

use std::ffi::OsString;
use std::path::PathBuf;

use bytesize::ByteSize;
use clap::{Args, Parser, Subcommand, ValueEnum};

use super::slurm::SlurmHook;
use super::yarn::YarnCommand;
use crate::resource::{Declaration, FetchMode, Visibility};

/// Hadoop writes these with one dash.
pub const HADOOP_OPTIONS: [&str; 4] = ["-files", "-archives", "-libjars", "-conf"];
const RUN_SWITCHES: [&str; 4] = ["--keep", "--discard", "--help", "-h"];

/// Gives tasks their side files and archives lazily, from one node-wide cache
#[derive(Parser)]
#[command(name = "sidefs", version, max_term_width = 110)]
pub struct Arguments {
    /// The node to use [default: /run/sidefs if one is set up there, else your own, started on demand]
    #[arg(long, global = true, env = "SIDEFS_MOUNT", value_name = "DIR", hide_env_values = true)]
    pub mount: Option<OsString>,
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Subcommand)]
pub enum Command {
    /// Run a command in a fresh working directory that holds the given entries
    Run(RunArguments),
    /// Pin the present versions and visibility of resources, as JSON
    Manifest {
        /// Also read each file and record its SHA-256
        #[arg(long)]
        checksum: bool,
        /// First copy local files into this private directory, which other nodes can reach
        #[arg(long, value_name = "URI")]
        stage: Option<String>,
        #[command(flatten)]
        resources: Resources,
    },
    /// Manage working directories, for schedulers and warm workers
    #[command(subcommand)]
    Container(ContainerCommand),
    /// Manage applications
    #[command(subcommand)]
    App(AppCommand),
    /// What the scripts in integrations/slurm run
    #[command(subcommand, hide = true)]
    Slurm(SlurmHook),
    /// Start a node
    Mount(MountArguments),
    /// Stop a node; its cache stays
    Unmount {
        #[arg(value_name = "DIR")]
        directory: PathBuf,
        /// Take no new containers, and wait for the present ones
        #[arg(long, conflicts_with = "force")]
        drain: bool,
        /// End the containers now; what their tasks left is kept
        #[arg(long)]
        force: bool,
    },
    /// Switch a running node to its binary and config as they are now on disk; tasks notice nothing
    Reload {
        /// Use this binary instead of the one at the path that the node was started from
        #[arg(long, value_name = "FILE")]
        binary: Option<PathBuf>,
    },
    /// Check that this machine and its node can serve, and say how to fix what cannot
    Doctor,
    /// Explain a path in a container: where it leads, or why it does not open
    Why {
        /// In a working directory; a relative one may also be in your latest container
        path: PathBuf,
    },
    /// Show entries, with their sources, versions and states
    Ls {
        /// A container, or a path in one [default: the current container, else all of yours]
        #[arg(value_name = "CONTAINER | PATH")]
        target: Option<PathBuf>,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Print the node's metrics in Prometheus's text format
    Metrics,
    /// Write man pages and shell completions into a directory, for packages
    #[command(hide = true)]
    Manuals { directory: PathBuf },
    /// Show the node and its cache
    Status {
        /// Keep it up to date until interrupted
        #[arg(long)]
        watch: bool,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Fetch resources into the cache now
    Prefetch {
        #[command(flatten)]
        resources: Resources,
        #[command(flatten)]
        owner: Owner,
    },
    /// Inspect and clean the cache
    #[command(subcommand)]
    Cache(CacheCommand),
    /// Write an index, through which a tar, tar.gz or zip is read lazily and checked
    Index(IndexArguments),
    /// What the listener in YARN's NodeManager runs
    #[command(subcommand, hide = true)]
    Yarn(YarnCommand),
    #[command(hide = true)]
    Internal { role: Role },
}

impl Command {
    /// The own failures of these must be told from the task's.
    pub fn runs_a_task(&self) -> bool {
        matches!(self, Self::Run(_) | Self::Yarn(YarnCommand::Launch(_)))
    }
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Role {
    Node,
    ScratchHelper,
    Server,
    Vet,
    Worker,
}

#[derive(Subcommand)]
pub enum ContainerCommand {
    /// Make a working directory and print its path
    Create {
        /// [default: a random one]
        id: Option<String>,
        /// Also link the entries into this directory
        #[arg(long, value_name = "DIR")]
        link_into: Option<PathBuf>,
        #[command(flatten)]
        resources: Resources,
        #[command(flatten)]
        owner: Owner,
    },
    /// Switch a working directory to other entries, under the processes that run in it
    Rebind {
        id: String,
        /// The application that it belongs to from now on
        #[arg(long)]
        app: Option<String>,
        #[command(flatten)]
        resources: Resources,
        #[command(flatten)]
        leftovers: Leftovers,
    },
    /// Remove a working directory and release its resources
    Remove {
        id: String,
        #[command(flatten)]
        leftovers: Leftovers,
    },
    /// List containers
    List {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Print the variables that a task in the container should get, as shell assignments
    Env { id: String },
    /// Print what a container runtime must bind, as Docker or Podman arguments quoted for a shell
    Mounts {
        /// The container
        id: String,
        /// Print the `mounts` of an OCI configuration instead
        #[arg(long)]
        json: bool,
    },
}

#[derive(Subcommand)]
pub enum AppCommand {
    /// Delete an application's own resources once its last container is gone
    Finish {
        app: String,
        /// Whose application it is (for root and service users)
        #[arg(long)]
        user: Option<String>,
    },
}

#[derive(Subcommand)]
pub enum CacheCommand {
    /// List cached resources
    List {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Delete resources that no container holds
    Evict {
        #[arg(required = true, value_name = "ID")]
        ids: Vec<String>,
    },
    /// Delete every resource that no container holds
    Clean,
    /// Check cached bytes against their checksums, and drop the damaged ones
    Verify,
}

#[derive(Args)]
pub struct RunArguments {
    /// The container's id [default: a random one]
    #[arg(long)]
    pub id: Option<String>,
    /// Also link the entries into this directory, and run the command there
    #[arg(long, value_name = "DIR")]
    pub link_into: Option<PathBuf>,
    /// Leave the container, with what the task left in it, for inspection
    #[arg(long, conflicts_with_all = ["output", "discard"])]
    pub keep: bool,
    /// Kill the task at its first failed read, before it sees the error
    #[arg(long)]
    pub stop_on_error: bool,
    /// The task and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    pub command: Vec<OsString>,
    #[command(flatten)]
    pub resources: Resources,
    #[command(flatten)]
    pub owner: Owner,
    #[command(flatten)]
    pub leftovers: Leftovers,
}

#[derive(Args)]
pub struct IndexArguments {
    /// A local file, which is left as it is
    pub archive: PathBuf,
    /// Where to write it; the name must end in .sidefs [default: ARCHIVE.sidefs]
    #[arg(long, value_name = "FILE")]
    pub output: Option<PathBuf>,
    /// Also run the command and record what it reads, so that a cold node fetches that first
    #[arg(long, requires = "command")]
    pub profile: bool,
    /// The name under which the command finds the archive [default: the index's file name]
    #[arg(long, requires = "profile")]
    pub name: Option<String>,
    /// The command to profile, and its arguments
    #[arg(last = true, requires = "profile")]
    pub command: Vec<OsString>,
}

#[derive(Args)]
pub struct MountArguments {
    /// Where the node's three mounts and its socket go
    #[arg(value_name = "DIR")]
    pub directory: PathBuf,
    /// Where resources and scratch files are kept; repeat it for several disks
    #[arg(long = "cache-dir", value_name = "DIR")]
    pub cache_dirs: Vec<PathBuf>,
    /// Evict idle resources beyond this size, such as 500M, 10G or 10GiB [default: 10GiB]
    #[arg(long, value_name = "SIZE")]
    pub target_size: Option<ByteSize>,
    /// A TOML file of settings
    #[arg(long, env = "SIDEFS_CONFIG", value_name = "FILE")]
    pub config: Option<PathBuf>,
    /// Stay in the foreground, and log to standard error
    #[arg(long)]
    pub foreground: bool,
}

#[derive(Args, Default)]
#[command(next_help_heading = "Resources")]
pub struct Resources {
    /// Files or directories, as a comma list of URI[#name]; repeats add up
    #[arg(long, value_name = "LIST")]
    pub files: Vec<String>,
    /// Archives, which appear unpacked
    #[arg(long, value_name = "LIST")]
    pub archives: Vec<String>,
    /// Jars for the class path; `dir/*` means the jars in a directory
    #[arg(long, value_name = "LIST")]
    pub libjars: Vec<String>,
    /// Resources pinned by `sidefs manifest`
    #[arg(long, value_name = "FILE")]
    pub manifest: Vec<PathBuf>,
    /// A Hadoop job configuration, such as job.xml
    #[arg(long, value_name = "FILE")]
    pub conf: Vec<PathBuf>,
    /// A Hadoop property, such as mapreduce.job.cache.files=URI
    #[arg(short = 'D', value_name = "KEY=VALUE")]
    pub definitions: Vec<String>,
    /// Who shares the cached copies [default: public where that can be proved, else private]
    #[arg(long)]
    pub visibility: Option<Visibility>,
    /// When bytes are fetched [default: opened for a directory of more than 1 MiB, else lazy]
    #[arg(long)]
    pub fetch: Option<FetchMode>,
    /// Of the directories among the resources, show only the files that match; repeats add up
    #[arg(long, value_name = "GLOB")]
    pub include: Vec<String>,
    /// Leave out the files that match, even if they are included; repeats add up
    #[arg(long, value_name = "GLOB")]
    pub exclude: Vec<String>,
    /// Those that came by another way than the command line.
    #[arg(skip)]
    pub declared: Vec<Declaration>,
}

#[derive(Args, Default)]
#[command(next_help_heading = "Owner")]
pub struct Owner {
    /// The application that this belongs to [default: one of its own]
    #[arg(long)]
    pub app: Option<String>,
    /// Act for this user (for root and service users)
    #[arg(long)]
    pub user: Option<String>,
}

#[derive(Args)]
#[command(next_help_heading = "What the task leaves")]
pub struct Leftovers {
    /// Move it into this directory, or upload it to this URI of a store [default for `run`: ./sidefs-<container>]
    #[arg(long, value_name = "DIR|URI", conflicts_with = "discard")]
    pub output: Option<PathBuf>,
    /// Delete it
    #[arg(long)]
    pub discard: bool,
}

impl Arguments {
    /// With an error comes whether the command is `run`, whose own failures have their own exit status.
    pub fn from_command_line() -> Result<Self, (clap::Error, bool)> {
        let mut words: Vec<OsString> = std::env::args_os().collect();
        let (mut subcommand, mut is_value) = (None, false);
        for word in words.iter_mut().skip(1) {
            let text = word.to_string_lossy().into_owned();
            if std::mem::take(&mut is_value) {
                continue;
            } else if text == "--"
                || !text.starts_with('-')
                    && subcommand.get_or_insert(text.clone()) != &text
                    && subcommand.as_deref() == Some("run")
            {
                // The task's own words start here.
                break;
            }
            if HADOOP_OPTIONS.contains(&text.split('=').next().unwrap_or_default()) {
                *word = format!("-{text}").into();
            }
            let takes_value =
                text == "--mount" || subcommand.as_deref() == Some("run") && !RUN_SWITCHES.contains(&&*text);
            is_value = takes_value && text.starts_with('-') && !text.contains('=');
        }
        Self::try_parse_from(words).map_err(|error| (error, subcommand.as_deref() == Some("run")))
    }
}
