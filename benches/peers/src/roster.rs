//! The contestants, and how each is built and launched.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs, io};

use crate::rows::Row;

/// One runtime, set up in one way.
#[derive(Clone, Copy, PartialEq)]
pub struct Contestant {
    /// What the report calls it.
    pub label: &'static str,
    /// What `--runtimes` calls it.
    pub runtime: &'static str,
    program: &'static str,
    /// Replaces the row's variant, unless empty.
    pub variant: &'static str,
    /// The value of `LOOPGROUP_BACKEND` in its environment.
    pub backend: &'static str,
}

pub const LOOPGROUP: Contestant = usual("loopgroup", "on-loopgroup");
pub const LOOPGROUP_BUSY: Contestant = LOOPGROUP.variant("loopgroup, busy polling", "busy");
pub const LOOPGROUP_URING: Contestant = Contestant {
    backend: "io-uring",
    ..usual("loopgroup-uring", "on-loopgroup").variant("loopgroup, io_uring", "")
};
pub const WITH_TOKIO: Contestant =
    usual("loopgroup-tokio", "on-loopgroup").variant("loopgroup, with_tokio", "tokio");
/// The same program again, whose ratio to the first shows the error of the method.
pub const TWIN: Contestant = LOOPGROUP.variant("loopgroup, second copy", "");
/// The program that `--baseline` names.
pub const BASELINE: Contestant = usual("baseline", "on-loopgroup");
pub const TOKIO: Contestant = usual("tokio", "on-tokio");
pub const TOKIO_SEND: Contestant = TOKIO.variant("tokio, Framed", "send");
pub const TOKIO_SMALL: Contestant = TOKIO.variant("tokio, Framed with 512 B buffers", "small");
pub const TOKIO_RAW: Contestant = TOKIO.variant("tokio, raw echo", "raw");
pub const TOKIO_FLUSH: Contestant = TOKIO.variant("tokio, pipeline_flush", "flush");
pub const BATCHING_FLOOR: Contestant = TOKIO.variant("batching floor", "batches");
pub const FASTWEBSOCKETS: Contestant = TOKIO.variant("fastwebsockets", "fast");
pub const THROUGH_AXUM: Contestant = LOOPGROUP.variant("loopgroup, upgraded from axum", "axum");
pub const UWEBSOCKETS: Contestant =
    usual("uwebsockets", "on-uwebsockets").variant("uWebSockets", "");
pub const TOKIO_MT: Contestant = usual("tokio-mt", "on-tokio").variant("tokio, multi-thread", "mt");
pub const SMOL: Contestant = usual("smol", "on-smol");
pub const MONOIO: Contestant = usual("monoio", "on-monoio");
pub const GLOMMIO: Contestant = usual("glommio", "on-glommio");
pub const COMPIO: Contestant = usual("compio", "on-compio");
pub const NETTY: Contestant = usual("netty", "OnNetty").variant("Netty", "");
pub const FLOOR: Contestant = usual("mio", "on-mio").variant("mio floor", "");
pub const FLOOR_SPIN: Contestant = FLOOR.variant("mio floor, spinning", "spin");
pub const URING_FLOOR: Contestant = usual("uring", "on-uring").variant("io_uring floor", "");

/// Every runtime, set up in its usual way.
pub const EVERYONE: [Contestant; 12] = [
    LOOPGROUP,
    LOOPGROUP_URING,
    WITH_TOKIO,
    TOKIO,
    TOKIO_MT,
    SMOL,
    MONOIO,
    GLOMMIO,
    COMPIO,
    NETTY,
    FLOOR,
    URING_FLOOR,
];

const fn usual(runtime: &'static str, program: &'static str) -> Contestant {
    Contestant {
        label: runtime,
        runtime,
        program,
        variant: "",
        backend: "mio",
    }
}

impl Contestant {
    const fn variant(self, label: &'static str, variant: &'static str) -> Self {
        Self {
            label,
            variant,
            ..self
        }
    }

    pub fn is_ours(self) -> bool {
        self.program == LOOPGROUP.program
    }

    pub fn is_floor(self) -> bool {
        [FLOOR.program, URING_FLOOR.program].contains(&self.program) || self == BATCHING_FLOOR
    }

    /// A web row has programs of its own, so that axum and rustls are no part of the others.
    pub fn program(self, is_web: bool) -> String {
        format!("{}{}", if is_web { "web-" } else { "" }, self.program)
    }

    /// The program and the arguments that come before the order.
    pub fn command_line(self, is_web: bool, baseline: Option<&Path>) -> io::Result<Vec<String>> {
        if let Some(program) = baseline.filter(|_| self == BASELINE) {
            return Ok(vec![program.display().to_string()]);
        }
        if self == UWEBSOCKETS {
            return Ok(vec![compile_uwebsockets()?.display().to_string()]);
        } else if self != NETTY {
            let program = env::current_exe()?.with_file_name(self.program(is_web));
            return Ok(vec![program.display().to_string()]);
        }
        let classpath = compile_netty()?;
        let mut line = vec!["java"];
        line.extend(JVM_OPTIONS);
        line.extend(["-cp", &classpath, self.program]);
        Ok(line.into_iter().map(String::from).collect())
    }
}

/// Builds the Rust programs of `rows`, beside this one.
pub fn build(rows: &[Row]) -> io::Result<()> {
    let programs: BTreeSet<_> = (rows.iter())
        .flat_map(|row| row.contestants.iter().map(|who| (*who, row.is_web)))
        .filter(|(who, _)| ![NETTY, UWEBSOCKETS].contains(who))
        .map(|(who, is_web)| who.program(is_web))
        .collect();
    if programs.is_empty() {
        return Ok(());
    }
    let this = env::current_exe()?;
    let target = this
        .ancestors()
        .nth(2)
        .expect("cargo puts programs in TARGET/release");
    // `--workspace` settles features the same way whichever programs are picked.
    let status = Command::new(env!("CARGO"))
        .args(["build", "--release", "--workspace", "--manifest-path"])
        .arg(package_file("Cargo.toml"))
        .arg("--target-dir")
        .arg(target)
        .args(programs.iter().flat_map(|program| ["--bin", program]))
        .status()?;
    status
        .success()
        .then_some(())
        .ok_or_else(|| io::Error::other("a contestant does not build"))
}

pub fn package_file(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(name)
}

/// A folder beside this program, for what a run leaves behind.
pub fn scratch() -> io::Result<PathBuf> {
    let folder = env::current_exe()?.with_file_name("scratch");
    fs::create_dir_all(&folder)?;
    Ok(folder)
}

const JARS: &str = "/usr/share/java";

const JVM_OPTIONS: [&str; 6] = [
    "-XX:+UseSerialGC",
    "-Xms256m",
    "-Dio.netty.leakDetection.level=disabled",
    // These let Netty swap the selector's key set for an array, and reach direct buffers' memory.
    "-Dio.netty.tryReflectionSetAccessible=true",
    "--add-opens=java.base/sun.nio.ch=ALL-UNNAMED",
    "--add-opens=java.base/java.nio=ALL-UNNAMED",
];

pub fn netty_version() -> Option<String> {
    fs::read_dir(JARS).ok()?.flatten().find_map(|entry| {
        let name = entry.file_name().into_string().ok()?;
        Some(
            name.strip_prefix("netty-common-")?
                .strip_suffix(".jar")?
                .to_owned(),
        )
    })
}

/// Compiles the Java contestant unless it is up to date, and gives its class path.
fn compile_netty() -> io::Result<String> {
    if netty_version().is_none() {
        return Err(io::Error::other(format!(
            "Netty is not in {JARS}: install libnetty-java"
        )));
    }
    let classes = scratch()?;
    let jars = [
        "netty-buffer",
        "netty-codec",
        "netty-common",
        "netty-transport",
        "jctools-core",
    ];
    let jars = jars.map(|jar| format!("{JARS}/{jar}.jar")).join(":");
    let source = package_file("netty/OnNetty.java");
    let modified = |path: &Path| fs::metadata(path).and_then(|file| file.modified()).ok();
    if modified(&classes.join("OnNetty.class")) < modified(&source) {
        let mut javac = Command::new("javac");
        crate::process::output(javac.args(["-cp", &jars, "-d"]).arg(&classes).arg(source))?;
    }
    Ok(format!("{}:{jars}", classes.display()))
}

/// Compiles the uWebSockets contestant against the source in `UWEBSOCKETS`, unless it is up to date.
fn compile_uwebsockets() -> io::Result<PathBuf> {
    let missing =
        || io::Error::other("set UWEBSOCKETS to a folder of its source, with uSockets inside");
    let root = PathBuf::from(env::var_os("UWEBSOCKETS").ok_or_else(missing)?);
    let (source, program) = (
        package_file("web/on_uwebsockets.cpp"),
        scratch()?.join("on-uwebsockets"),
    );
    let modified = |path: &Path| fs::metadata(path).and_then(|file| file.modified()).ok();
    if modified(&program) < modified(&source) {
        let sockets = root.join("uSockets/src");
        let in_c = [
            "bsd.c",
            "context.c",
            "loop.c",
            "socket.c",
            "udp.c",
            "eventing/epoll_kqueue.c",
        ];
        // g++ would take the C files for C++.
        let mut compiler = Command::new("gcc");
        compiler
            .args([
                "-O3",
                "-flto",
                "-pthread",
                "-DLIBUS_NO_SSL",
                "-DUWS_NO_ZLIB",
                "-std=c++20",
                "-o",
            ])
            .arg(&program);
        compiler
            .arg("-I")
            .arg(root.join("src"))
            .arg("-I")
            .arg(&sockets)
            .arg(source);
        crate::process::output(
            compiler
                .args(in_c.map(|file| sockets.join(file)))
                .args(["-lstdc++", "-lm"]),
        )?;
    }
    Ok(program)
}
