//! A folder and a cgroup for this process, which go away however it ends.

use std::{
    fs,
    os::unix::process::CommandExt,
    path::{Path, PathBuf},
    process::{Child, ExitCode, Stdio},
    sync::{
        OnceLock,
        atomic::{AtomicU32, Ordering},
    },
};

use anyhow::{Context, Result, anyhow};
use parking_lot::Mutex;
use signal_hook::{consts, iterator::Signals};

use crate::cmd;

/// Waits for its input to end, which at the latest our death brings about. Then it ends the
/// processes in our cgroup, all of which we started. Namespaces have no names and end with them.
const JANITOR: &str = r#"
read -r _
for _ in $(seq 200); do
  find "$1" -name cgroup.procs -exec cat {} + | xargs -r kill -9
  find "$1" -depth -type d -exec rmdir {} + && break
  sleep 0.05
done
rm -rf --one-file-system "$2"
"#;

pub struct Scratch {
    folder: PathBuf,
    /// Holds everything that this process starts.
    pub top: PathBuf,
    /// Below `top`; holds this process and, unless they move, its children.
    pub cgroup: PathBuf,
    home: PathBuf,
    janitor: Mutex<Child>,
}

static SCRATCH: OnceLock<Result<Scratch, String>> = OnceLock::new();

impl Scratch {
    pub fn get() -> Result<&'static Self> {
        let scratch = SCRATCH.get_or_init(|| Self::create().map_err(|error| format!("{error:#}")));
        scratch.as_ref().map_err(|error| anyhow!("{error}"))
    }

    fn create() -> Result<Self> {
        crate::tools::require_root("test")?;
        let mounts = fs::read_to_string("/proc/self/mounts")?;
        let mount = mounts
            .lines()
            .map(|line| line.split(' ').collect::<Vec<_>>())
            .find(|f| f.get(2) == Some(&"cgroup2"));
        let mount = PathBuf::from(mount.context("the rig needs a mounted cgroup2 file system")?[1]);
        let own = fs::read_to_string("/proc/self/cgroup")?;
        let home = mount.join(
            own.lines()
                .find_map(|line| line.strip_prefix("0::/"))
                .unwrap_or(""),
        );

        let name = format!("towline-rig-{}", std::process::id());
        let (top, folder) = (home.join(&name), std::env::temp_dir().join(&name));
        let mut janitor = cmd!("sh", "-c", JANITOR, "janitor", top, folder);
        janitor
            .process_group(0)
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::null());
        let janitor = Mutex::new(janitor.spawn()?);

        let cgroup = top.join("main");
        fs::create_dir(&folder)?;
        fs::create_dir_all(&cgroup)
            .with_context(|| format!("cannot create {}", cgroup.display()))?;
        join(&cgroup)?;
        let (_, most) = nix::sys::resource::getrlimit(nix::sys::resource::Resource::RLIMIT_NOFILE)?;
        nix::sys::resource::setrlimit(nix::sys::resource::Resource::RLIMIT_NOFILE, most, most)?;
        Ok(Self {
            folder,
            top,
            cgroup,
            home,
            janitor,
        })
    }

    /// A path that nothing has used yet, ending in `name`.
    pub fn path(&self, name: &str) -> PathBuf {
        static COUNT: AtomicU32 = AtomicU32::new(0);
        self.folder
            .join(format!("{}-{name}", COUNT.fetch_add(1, Ordering::Relaxed)))
    }

    /// Cleans up now, so that nothing is left by the time that this process exits.
    pub fn finish() {
        let Some(Ok(scratch)) = SCRATCH.get() else {
            return;
        };
        let mut janitor = scratch.janitor.lock();
        if join(&scratch.home).is_ok() {
            // Waiting closes its input.
            let _ = janitor.wait();
        }
    }

    /// Ends a program: cleans up, and reports its error if there is one.
    pub fn conclude(outcome: Result<()>) -> ExitCode {
        Self::finish();
        outcome
            .inspect_err(|error| eprintln!("error: {error:#}"))
            .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
    }

    /// Makes Ctrl-C and SIGTERM clean up before exiting.
    pub fn finish_on_signal() -> Result<()> {
        let mut signals = Signals::new([consts::SIGINT, consts::SIGTERM])?;
        std::thread::spawn(move || {
            let signal = signals.forever().next();
            // Holding the streams keeps the main thread from reporting the consequences.
            let _quiet = (std::io::stdout().lock(), std::io::stderr().lock());
            Self::finish();
            std::process::exit(128 + signal.unwrap_or(0));
        });
        Ok(())
    }
}

fn join(cgroup: &Path) -> Result<()> {
    Ok(fs::write(
        cgroup.join("cgroup.procs"),
        std::process::id().to_string(),
    )?)
}

/// A new, empty folder in the scratch space.
pub fn folder(name: &str) -> Result<PathBuf> {
    let path = Scratch::get()?.path(name);
    fs::create_dir(&path)?;
    Ok(path)
}

/// A new file in the scratch space.
pub fn file(name: &str, content: impl AsRef<[u8]>) -> Result<PathBuf> {
    let path = Scratch::get()?.path(name);
    fs::write(&path, content)?;
    Ok(path)
}
