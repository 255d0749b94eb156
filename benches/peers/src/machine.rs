//! The cores to use, and what a reader needs to know about the machine and the peers.

use std::collections::HashSet;
use std::process::Command;
use std::{fs, io};

use rustix::process::{Resource, getrlimit, setrlimit};
use rustix::thread::{CpuSet, sched_getaffinity};

pub struct Machine {
    cpus: Vec<usize>,
}

impl Machine {
    /// Finds the cores that this process may use, and takes all the descriptors that it may.
    pub fn claim() -> io::Result<Self> {
        let mut descriptors = getrlimit(Resource::Nofile);
        descriptors.current = descriptors.maximum;
        setrlimit(Resource::Nofile, descriptors)?;

        let allowed = sched_getaffinity(None)?;
        let mut cpus: Vec<_> = (0..CpuSet::MAX_CPU)
            .filter(|&cpu| allowed.is_set(cpu))
            .collect();
        // Hardware threads of one core list the same siblings: keep the first of each.
        let mut cores = HashSet::new();
        cpus.retain(|cpu| {
            let path = format!("/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list");
            fs::read_to_string(path).map_or(true, |siblings| cores.insert(siblings))
        });
        if cpus.len() < 2 {
            return Err(io::Error::other(
                "the server and the load need a core each; found one",
            ));
        }
        Ok(Self { cpus })
    }

    pub fn load_cpu(&self) -> usize {
        self.cpus[0]
    }

    /// A core for each of `loops`. The load's comes last, so it is shared only if it must be.
    pub fn server_cpus(&self, loops: usize) -> Vec<usize> {
        self.cpus.iter().rev().take(loops).copied().collect()
    }

    pub fn describe(&self) -> String {
        let model = field("/proc/cpuinfo", "model name").unwrap_or_else(|_| "unknown CPU".into());
        let kernel = fs::read_to_string("/proc/sys/kernel/osrelease").unwrap_or_default();
        let memory = match bytes_field("/proc/meminfo", "MemTotal") {
            Ok(bytes) => format!("{:.0} GiB", bytes / f64::from(1 << 30)),
            Err(_) => "unknown memory".into(),
        };
        format!(
            "{model}, {} cores, {memory}, Linux {}",
            self.cpus.len(),
            kernel.trim()
        )
    }
}

/// Gives this thread a table of descriptors of its own, since the limit is on each table and a row
/// may hold thousands of connections to every contestant at once.
///
/// With `batch`, this thread and the processes that it starts do not preempt whoever wakes them.
/// Server and load then take long turns, and each finds a full batch of work.
pub fn prepare_lane(batch: bool) -> io::Result<()> {
    let priority = libc::sched_param { sched_priority: 0 };
    // SAFETY: a lane closes every descriptor that it opens, and is handed none by another thread.
    // The second call only reads `priority`.
    let failed = unsafe {
        libc::unshare(libc::CLONE_FILES) != 0
            || batch && libc::sched_setscheduler(0, libc::SCHED_BATCH, &priority) != 0
    };
    if failed {
        return Err(io::Error::last_os_error());
    }
    Ok(())
}

/// The versions of the compilers and of every runtime.
pub fn versions() -> String {
    let crates = [
        "loopgroup",
        "tokio",
        "tokio-util",
        "smol",
        "monoio",
        "glommio",
        "compio",
        "mio",
        "hyper",
    ];
    let found = crates.into_iter().map(locked_version).chain([
        crate::roster::netty_version().map(|version| format!("Netty {version}")),
        tool_version("java"),
        tool_version("rustc"),
    ]);
    found.flatten().collect::<Vec<_>>().join(", ")
}

/// The newest version in the lock file: an older one is some peer's own dependency.
fn locked_version(name: &str) -> Option<String> {
    let lock = fs::read_to_string(crate::roster::package_file("Cargo.lock")).ok()?;
    let (_, rest) = lock.rsplit_once(&format!("name = \"{name}\"\nversion = \""))?;
    Some(format!("{name} {}", rest.split('"').next()?))
}

fn tool_version(tool: &str) -> Option<String> {
    let output = Command::new(tool).arg("--version").output().ok()?;
    let text = String::from_utf8_lossy(&output.stdout);
    let mut words = text.split_whitespace();
    Some(format!("{} {}", words.next()?, words.next()?))
}

/// The value on the first `name: value` line of a file.
pub fn field(path: &str, name: &str) -> io::Result<String> {
    let text = fs::read_to_string(path)?;
    let mut fields = text.lines().filter_map(|line| line.split_once(':'));
    match fields.find(|(key, _)| key.trim() == name) {
        Some((_, value)) => Ok(value.trim().to_owned()),
        None => Err(io::Error::other(format!("no `{name}` in {path}"))),
    }
}

/// A field that the kernel gives in kB.
pub fn bytes_field(path: &str, name: &str) -> io::Result<f64> {
    Ok(number(field(path, name)?.trim_end_matches(" kB"))? * 1024.0)
}

pub fn number(text: &str) -> io::Result<f64> {
    text.parse()
        .map_err(|_| io::Error::other(format!("expected a number, found `{text}`")))
}
