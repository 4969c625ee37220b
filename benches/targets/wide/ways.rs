//! The ways in which a task can come by its input.
//!
//! Each is a script that makes the directory `task`, with an archive's content in `task/data`, or with plain files in
//! `task` itself. It is given `$NAME`, the origin's `$ROOT` URL, the comma list `$URLS` of all that the origin has, the
//! directory `$SERVED` that holds the same, and `$INPUTS`.

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    /// The input is there already. Its output is the right one.
    Local,
    /// Warm, this is the local disk.
    Copy,
    Mount,
    /// The script is the options of `container create`.
    Sidefs,
    Rootless,
}

#[derive(Clone, Copy)]
pub struct Way {
    pub kind: Kind,
    pub label: &'static str,
    pub script: &'static str,
}

impl Way {
    pub fn is_ours(self) -> bool {
        matches!(self.kind, Kind::Sidefs | Kind::Rootless)
    }

    pub const fn rootless(self) -> Self {
        Self { kind: Kind::Rootless, ..self }
    }
}

const fn way(kind: Kind, label: &'static str, script: &'static str) -> Way {
    Way { kind, label, script }
}

pub const LOCAL_TREE: Way = way(Kind::Local, "local disk", "mkdir task; ln -s \"$INPUTS/trees/$NAME\" task/data");
pub const LOCAL_FILES: Way = way(Kind::Local, "local disk", "ln -s \"$SERVED\" task");
pub const LOCAL_SCRATCH: Way = way(Kind::Local, "local disk", "mkdir task");

pub const TGZ: Way = way(Kind::Sidefs, "sidefs, tgz", "--archives $ROOT$NAME.tgz#data");
pub const ZIP: Way = way(Kind::Sidefs, "sidefs, zip", "--archives $ROOT$NAME.zip#data");
pub const INDEXED: Way = way(Kind::Sidefs, "sidefs, indexed tgz", "--archives $ROOT$NAME.tgz.sidefs#data");
pub const ZST: Way = way(Kind::Sidefs, "sidefs", "--archives $ROOT$NAME.tar.zst#data");
pub const XZ: Way = way(Kind::Sidefs, "sidefs", "--archives $ROOT$NAME.tar.xz#data");
pub const FILES: Way = way(Kind::Sidefs, "sidefs", "--files $URLS");
pub const LIBJARS: Way = way(Kind::Sidefs, "sidefs", "--libjars $URLS");
pub const SCRATCH: Way = way(Kind::Sidefs, "sidefs", "");

pub const PIPE: Way = way(
    Kind::Copy,
    "`curl`, `igzip` and `tar` in a pipe",
    "mkdir -p task/data; curl -sf $ROOT$NAME.tgz | igzip -dc | tar -xC task/data",
);
pub const ZSTD_PIPE: Way = way(
    Kind::Copy,
    "`curl`, `zstd` and `tar` in a pipe",
    "mkdir -p task/data; curl -sf $ROOT$NAME.tar.zst | zstd -dc | tar -xC task/data",
);
pub const XZ_PIPE: Way = way(
    Kind::Copy,
    "`curl`, `xz -T0` and `tar` in a pipe",
    "mkdir -p task/data; curl -sf $ROOT$NAME.tar.xz | xz -dc -T0 | tar -xC task/data",
);
pub const UNZIP: Way =
    way(Kind::Copy, "`curl`, then `unzip`", "mkdir task; curl -sfO $ROOT$NAME.zip; unzip -q $NAME.zip -d task/data");
pub const CURL: Way = way(
    Kind::Copy,
    "`curl`, 64 at once",
    "mkdir task; (IFS=,; cd task; curl -sfZ --parallel-max 64 --parallel-immediate --remote-name-all $URLS)",
);
pub const RCLONE_COPY: Way = way(
    Kind::Copy,
    "`rclone copy`, 32 files or 8 streams at once",
    "rclone -q copy --checkers 32 --transfers 32 --multi-thread-streams 8 --multi-thread-cutoff 64M \
        --http-url $ROOT :http: task",
);

pub const FUSE_ZIP: Way = way(
    Kind::Mount,
    "`curl`, then `fuse-zip`",
    "mkdir -p task/data; curl -sfO $ROOT$NAME.zip; fuse-zip -r $NAME.zip task/data",
);
pub const RATARMOUNT: Way = way(
    Kind::Mount,
    "`curl`, then `ratarmount` on the tgz",
    "mkdir -p task/data; curl -sfO $ROOT$NAME.tgz; ratarmount $NAME.tgz task/data",
);
pub const SQUASHFUSE: Way = way(
    Kind::Mount,
    "`squashfuse` over `rclone mount`, from a converted image",
    "mkdir -p remote task/data; rclone mount --daemon --vfs-cache-mode full --http-url $ROOT :http: remote
    squashfuse_ll remote/$NAME.squashfs task/data",
);
pub const RCLONE_MOUNT: Way = way(
    Kind::Mount,
    "`rclone mount`",
    "mkdir task; rclone mount --daemon --checkers 32 --vfs-cache-mode full --http-url $ROOT :http: task",
);
pub const RCLONE_SCRATCH: Way =
    way(Kind::Mount, "`rclone mount` of a local directory", "mkdir task real; rclone mount --daemon real task");
