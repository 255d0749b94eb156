//! What a script can do to hosts and to the network.

use std::time::Duration;

use super::failure::Failure;
use super::simulation::Simulation;
use crate::sys::sim_backend::{Goal, HostId, Link, ProcessEnd, SIGTERM};

/// [`run_with_faults`](Simulation::run_with_faults) makes about this many changes.
const CHANGES: u32 = 20;

/// Something that can befall a host, for [`Simulation::run_with_faults`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Fault {
    /// It is cut off from one other host or from all, until that is healed.
    Partition,
    /// As `Partition`, but in one direction.
    OneWayPartition,
    /// Its connections with all other hosts are [reset](Simulation::reset_connections).
    Reset,
    /// It is [paused](Simulation::pause), and later resumed.
    Pause,
    /// It [crashes](Simulation::crash), and later restarts.
    Crash,
    /// Its process is [killed](Simulation::kill), and later restarts.
    Kill,
    /// It gets [SIGTERM](Simulation::terminate), and restarts some time after it has exited.
    Terminate,
}

impl Fault {
    /// Every kind.
    pub const ALL: &[Self] = &[
        Self::Partition,
        Self::OneWayPartition,
        Self::Reset,
        Self::Pause,
        Self::Crash,
        Self::Kill,
        Self::Terminate,
    ];
}

/// Faults of the network.
impl Simulation {
    /// Sets every link that [`set_link`](Self::set_link) has not. A host's loopback takes only the size of
    /// the buffers and the splitting from it.
    pub fn set_default_link(&mut self, link: Link) {
        self.world.lock().network.medium.link = link;
    }

    /// Sets the link in one direction. With one name twice, that is the host's loopback.
    #[track_caller]
    pub fn set_link(&mut self, from: &str, to: &str, link: Link) {
        let hosts = (self.host(from), self.host(to));
        let routes = &mut self.world.lock().network.medium.routes;
        routes.entry(hosts).or_default().link = Some(link);
    }

    /// Lets nothing pass between the two sides, until [`heal`](Self::heal). Datagrams are lost, and
    /// connections fall silent.
    #[track_caller]
    pub fn partition(&mut self, one: &[impl AsRef<str>], other: &[impl AsRef<str>]) {
        self.partition_one_way(one, other);
        self.partition_one_way(other, one);
    }

    /// Lets nothing pass in one direction, not even acknowledgements, until [`heal`](Self::heal).
    #[track_caller]
    pub fn partition_one_way(&mut self, from: &[impl AsRef<str>], to: &[impl AsRef<str>]) {
        for from in from {
            for to in to {
                self.set_cut((self.host(from.as_ref()), self.host(to.as_ref())), true);
            }
        }
    }

    /// Ends every partition.
    pub fn heal(&mut self) {
        let routes = Vec::from_iter(self.world.lock().network.medium.routes.keys().copied());
        for hosts in routes {
            self.set_cut(hosts, false);
        }
    }

    /// Resets the connections between two hosts at both ends, as a firewall might.
    #[track_caller]
    pub fn reset_connections(&mut self, one: &str, other: &str) {
        let hosts = (self.host(one), self.host(other));
        self.note(format_args!("resets the connections of {one} and {other}"));
        self.world.lock().network.reset_between(hosts.0, hosts.1);
    }

    /// Notes in the record what the script is about to do to `host`, and finds that host.
    #[track_caller]
    fn target(&mut self, verb: &str, host: &str) -> HostId {
        let id = self.host(host);
        self.note(format_args!("{verb} {host}"));
        id
    }

    /// Cuts or heals one direction. Returns whether that changed anything.
    fn set_cut(&self, hosts: (HostId, HostId), is_cut: bool) -> bool {
        let network = &mut self.world.lock().network;
        let medium = &mut network.medium;
        let route = medium.routes.entry(hosts).or_default();
        if hosts.0 == hosts.1 || std::mem::replace(&mut route.is_cut, is_cut) == is_cut {
            return false;
        }
        let [from, to] = [hosts.0, hosts.1].map(|host| medium.hosts[host].name.clone());
        let verb = if is_cut { "cuts" } else { "heals" };
        medium.note_landmark(format_args!("{verb} the way from {from} to {to}"));
        match is_cut {
            true => network.probe_between(hosts.0, hosts.1),
            false => network.retransmit(),
        }
        true
    }
}

/// Faults of hosts.
impl Simulation {
    /// Stops the host's threads, as SIGSTOP would. Its clock goes on, and its kernel still takes
    /// connections and data. A host with no process is left as it is.
    #[track_caller]
    pub fn pause(&mut self, host: &str) {
        let (id, is_running) = (self.target("pauses", host), self.is_running(host));
        self.world.lock().scheduler.hosts[id].is_paused = is_running;
    }

    /// Undoes [`pause`](Self::pause).
    #[track_caller]
    pub fn resume(&mut self, host: &str) {
        let id = self.target("resumes", host);
        self.world.lock().scheduler.hosts[id].is_paused = false;
    }

    /// Cuts the host's power. None of its code runs, and its peers hear nothing. After a restart, what they
    /// send on their old connections resets those.
    #[track_caller]
    pub fn crash(&mut self, host: &str) {
        let id = self.target("crashes", host);
        self.world.lock().end_process(id, ProcessEnd::PowerLoss);
    }

    /// Ends the host's process, as SIGKILL would. None of its code runs, and its kernel closes its sockets.
    #[track_caller]
    pub fn kill(&mut self, host: &str) {
        let id = self.target("kills", host);
        self.world.lock().end_process(id, ProcessEnd::Exit);
    }

    /// Calls the host's `main` again, in a new process. One that is still running is killed first.
    #[track_caller]
    pub fn restart(&mut self, host: &str) {
        if self.is_running(host) {
            self.kill(host);
        }
        self.note(format_args!("restarts {host}"));
        self.start(self.host(host));
    }

    /// Sends SIGTERM, which begins the drain of [`run`](crate::run) and resolves
    /// [`signal::shutdown`](crate::signal::shutdown). A process that does not catch it is killed.
    #[track_caller]
    pub fn terminate(&mut self, host: &str) {
        let id = self.target("sends SIGTERM to", host);
        self.world.signal(id, SIGTERM);
    }

    /// Sends a signal, for [`Signals`](crate::signal::Signals). A process that does not catch it is
    /// killed, whichever it is.
    #[cfg(unix)]
    #[track_caller]
    pub fn signal(&mut self, host: &str, signal: crate::signal::Signal) {
        let id = self.target(&format!("sends {signal:?} to"), host);
        self.world.signal(id, signal.as_raw());
    }
}

/// Faults drawn from the seed.
impl Simulation {
    /// Lets time pass while `faults` befall `hosts`. About 20 times, at random, one host gets a fault or
    /// recovers from the one that it has, so faults overlap. At the end all have recovered: a host
    /// that is still draining is waited for, and fails the run if that takes as long as the
    /// [time limit](Self::set_time_limit).
    ///
    /// # Errors
    ///
    /// As for [`run_for`](Self::run_for).
    ///
    /// # Panics
    ///
    /// Panics if `hosts` or `faults` is empty.
    #[track_caller]
    pub fn run_with_faults(
        &mut self,
        duration: Duration,
        hosts: &[impl AsRef<str>],
        faults: &[Fault],
    ) -> Result<(), Failure> {
        assert!(
            !hosts.is_empty() && !faults.is_empty(),
            "`run_with_faults` needs a host and a fault"
        );
        let hosts: Vec<_> = hosts.iter().map(AsRef::as_ref).collect();
        for host in &hosts {
            self.host(host);
        }
        let (mut random, mut left) = (self.random(), duration);
        let mut active = vec![None; hosts.len()];
        let longest_calm = (duration / CHANGES * 2).max(Duration::from_micros(1));
        while let calm = random.duration(Duration::ZERO..=longest_calm)
            && calm < left
        {
            self.run_for(calm)?;
            left -= calm;
            let victim = random.below(hosts.len());
            active[victim] = match active[victim].take() {
                Some(fault) => self.recover(hosts[victim], fault),
                None => self.inject(hosts[victim], faults[random.below(faults.len())]),
            };
        }
        self.run_for(left)?;
        let recover = |(host, fault): (_, Option<_>)| self.recover(host, fault?).map(|_| host);
        for host in Vec::from_iter(hosts.into_iter().zip(active).filter_map(recover)) {
            let limit = self.world.lock().scheduler.time_limit;
            self.set_time_limit(self.elapsed().saturating_add(limit));
            let drained = self.run_to(Goal::Exit(self.host(host)));
            self.set_time_limit(limit);
            drained?;
            self.restart(host);
        }
        Ok(())
    }

    fn inject(&mut self, host: &str, fault: Fault) -> Option<ActiveFault> {
        let (id, mut random) = (self.host(host), self.random());
        let hosts = self.world.lock().scheduler.hosts.len();
        let mut others: Vec<_> = (0..hosts).filter(|other| *other != id).collect();
        match fault {
            Fault::Partition | Fault::OneWayPartition => {
                if others.len() > 1 && random.chance(0.5) {
                    others = vec![others[random.below(others.len())]];
                }
                let mut routes: Vec<_> =
                    others.iter().flat_map(|&it| [(id, it), (it, id)]).collect();
                if fault == Fault::OneWayPartition {
                    let is_outward = random.chance(0.5);
                    routes.retain(|route| (route.0 == id) == is_outward);
                }
                routes.retain(|route| self.set_cut(*route, true));
                return Some(ActiveFault::Cut(routes));
            }
            Fault::Reset => {
                self.note(format_args!("resets the connections of {host}"));
                (others.into_iter()).for_each(|it| self.world.lock().network.reset_between(id, it));
                return None;
            }
            // A client that has finished must not be started again.
            _ if !self.is_running(host) => return None,
            Fault::Pause => {
                self.pause(host);
                return Some(ActiveFault::Paused);
            }
            Fault::Crash => self.crash(host),
            Fault::Kill => self.kill(host),
            Fault::Terminate => self.terminate(host),
        }
        Some(ActiveFault::Down)
    }

    /// Gives the fault back if the host is still draining.
    fn recover(&mut self, host: &str, fault: ActiveFault) -> Option<ActiveFault> {
        match fault {
            ActiveFault::Cut(routes) => routes
                .into_iter()
                .for_each(|it| _ = self.set_cut(it, false)),
            ActiveFault::Paused => self.resume(host),
            ActiveFault::Down if self.is_running(host) => return Some(fault),
            ActiveFault::Down => self.restart(host),
        }
        None
    }
}

#[derive(Clone)]
enum ActiveFault {
    Cut(Vec<(HostId, HostId)>),
    Paused,
    Down,
}
