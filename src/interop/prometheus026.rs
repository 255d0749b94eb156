//! The metrics of loops, servers and pools, for prometheus-client 0.26. Needs the `prometheus` feature.
//!
//! ```
//! use axum::{Router, http::header::CONTENT_TYPE, routing::get};
//! use loopgroup::interop::prometheus026::Exporter;
//!
//! # let workers = loopgroup::EventLoopGroup::new(1)?;
//! let exporter = Exporter::new();
//! exporter.add_group(&workers);
//! let scrape = async move || ([(CONTENT_TYPE, Exporter::CONTENT_TYPE)], exporter.to_text());
//! let app: Router = Router::new().route("/metrics", get(scrape));
//! # std::io::Result::Ok(())
//! ```
//!
//! To serve them beside metrics of your own, give a clone to `Registry::register_collector`.
//!
//! | Names | Labels | From |
//! | --- | --- | --- |
//! | `loopgroup_loop_*` | `loop` | [`Metrics`] |
//! | `loopgroup_server_*` | `server` | [`ServerMetrics`] |
//! | `loopgroup_pool_*` | `pool`, `loop` | [`PoolMetrics`] |
//!
//! `loopgroup_loop_closes_total` and `loopgroup_server_closes_total` also have a `reason`, which is a
//! [`CloseReason`] in snake case. Nothing is read until a scrape, and a stuck loop does not hold one up.

use std::fmt;
use std::hash::Hash;
use std::sync::{Arc, Weak};

pub use prometheus_client;
use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, text};
use prometheus_client::metrics::MetricType::{self, Counter, Gauge};
use prometheus_client::registry::Registry;

use crate::bootstrap::{Pool, PoolCounters, PoolMetrics, Reusable, Server, ServerMetrics};
use crate::drain::Workload;
use crate::event_loop::{EventLoop, Metrics};
use crate::group::{AnyGroup, WorkerGroup};
use crate::net::CloseReason;
use crate::sync::{Mutex, lock};

/// The groups, servers and pools whose metrics are exported. Clones share them, so any loop can add its
/// own pools. It keeps none of them running.
#[derive(Clone, Default)]
pub struct Exporter(Arc<Mutex<Exported>>);

type Labels = Vec<(&'static str, String)>;
type ServerReader = Box<dyn Fn() -> Option<ServerMetrics> + Send>;

#[derive(Default)]
struct Exported {
    groups: Vec<Arc<dyn Workload>>,
    servers: Vec<(Labels, ServerReader)>,
    pools: Vec<(Labels, Weak<PoolCounters>)>,
}

impl Exporter {
    /// The `Content-Type` of [`to_text`](Self::to_text).
    pub const CONTENT_TYPE: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

    /// An exporter of nothing yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// Exports each of the group's loops, under its name.
    pub fn add_group(&self, group: &impl WorkerGroup) {
        let group = AnyGroup::of(group).core().clone();
        let groups = &mut lock(&self.0).groups;
        groups.retain(|known| known.drain().name != group.drain.name);
        groups.push(group);
    }

    /// Exports a server under `name`, in place of any that had it, until the server has closed, has no
    /// connection and no handle.
    pub fn add_server<A: 'static>(&self, name: &str, server: &Server<A>) {
        let (labels, servers) = (vec![label("server", name)], &mut lock(&self.0).servers);
        servers.retain(|(known, read)| *known != labels && read().is_some());
        servers.push((labels, Box::new(server.metrics_reader())));
    }

    /// Exports a pool under `name` and its loop's name, in place of any that had both, until it is dropped.
    pub fn add_pool<K, C>(&self, name: &str, pool: &Pool<K, C>)
    where
        K: Hash + Eq + Clone + 'static,
        C: Reusable,
    {
        let (event_loop, counters) = pool.counters();
        let labels = vec![label("pool", name), label("loop", event_loop.name())];
        let pools = &mut lock(&self.0).pools;
        pools.retain(|(known, pool)| *known != labels && pool.strong_count() > 0);
        pools.push((labels, Arc::downgrade(counters)));
    }

    /// The body of a scrape's response.
    pub fn to_text(&self) -> String {
        let (mut registry, mut body) = (Registry::default(), String::new());
        registry.register_collector(Box::new(self.clone()));
        text::encode(&mut body, &registry).expect("a `String` takes every write");
        body
    }
}

fn label(name: &'static str, value: &str) -> (&'static str, String) {
    (name, value.to_owned())
}

/// A metric's name, type, help and value.
type Family<M> = (&'static str, MetricType, &'static str, fn(&M) -> f64);

#[rustfmt::skip]
const OF_LOOPS: &[Family<Metrics>] = &[
    ("busy_seconds", Counter, "Time spent running tasks.", |m| m.busy_time.as_secs_f64()),
    ("cpu_seconds", Counter, "CPU time of the loop's thread.", |m| m.cpu_time.as_secs_f64()),
    ("tasks", Gauge, "Live tasks.", |m| m.tasks_live as f64),
    ("tokio_tasks", Gauge, "Live tasks of tokio's.", |m| m.tokio_tasks as f64),
    ("tasks_spawned", Counter, "Tasks accepted.", |m| m.tasks_spawned as f64),
    ("tasks_refused", Counter, "Tasks refused.", |m| m.tasks_refused as f64),
    ("queue_depth", Gauge, "Tasks that wait to be polled.", |m| m.queue_depth as f64),
    ("channels", Gauge, "Open channels and listeners.", |m| m.channels as f64),
    ("timers", Gauge, "Armed timers.", |m| m.timers as f64),
    ("polls", Counter, "Polls of tasks.", |m| m.polls as f64),
    ("turns", Counter, "Turns of the loop.", |m| m.turns as f64),
    ("wake_ups", Counter, "Times that the loop slept and was woken.", |m| m.wake_ups as f64),
    ("panics", Counter, "Panics caught.", |m| m.panics as f64),
    ("stalls", Counter, "Polls that the watchdog found stuck.", |m| m.stalls as f64),
    ("off_loop_polls", Counter, "Polls of its channels from other threads.", |m| m.off_loop_polls as f64),
    ("blocking_queued", Gauge, "Blocking jobs that wait for a thread.", |m| m.blocking_queued as f64),
    ("blocking_running", Gauge, "Blocking jobs that have a thread.", |m| m.blocking_running as f64),
    ("dead", Gauge, "1 if the loop has died.", |m| m.dead_loops as f64),
    ("pooled_idle", Gauge, "Idle connections in its pools.", |m| m.pooled_idle as f64),
    ("zero_copy_bytes", Counter, "Bytes sent with no copy.", |m| m.zero_copy_bytes as f64),
    ("throttle_waits", Counter, "Waits for a rate limit.", |m| m.throttle_waits as f64),
    ("aged_out", Counter, "Connections that reached their maximum age.", |m| m.aged_out as f64),
    ("stalled_peers", Counter, "Peers that stalled or vanished.", |m| m.stalled_peers as f64),
];

#[rustfmt::skip]
const OF_SERVERS: &[Family<ServerMetrics>] = &[
    ("open", Gauge, "Connections that are being served.", |m| m.open as f64),
    ("accepted", Counter, "Connections accepted.", |m| m.accepted as f64),
    ("refused", Counter, "Connections closed unserved.", |m| m.refused as f64),
    ("accept_errors", Counter, "Failed attempts to accept.", |m| m.accept_errors as f64),
    ("filtered", Counter, "Connections that the filter turned away.", |m| m.filtered as f64),
    ("over_ip_limit", Counter, "Connections over their address's limit.", |m| m.over_ip_limit as f64),
    ("datagrams_received", Counter, "Datagrams received.", |m| m.datagrams.received as f64),
    ("datagrams_sent", Counter, "Datagrams sent.", |m| m.datagrams.sent as f64),
    ("datagrams_dropped_incoming", Counter, "Datagrams that reached no handler.", |m| m.datagrams.dropped_incoming as f64),
    ("datagrams_dropped_outgoing", Counter, "Datagrams that could not be sent.", |m| m.datagrams.dropped_outgoing as f64),
    ("datagram_errors", Counter, "Errors that a datagram pipeline has gone on after.", |m| m.datagrams.errors as f64),
];

#[rustfmt::skip]
const OF_POOLS: &[Family<PoolMetrics>] = &[
    ("idle", Gauge, "Connections that lie idle.", |m| m.idle as f64),
    ("in_use", Gauge, "Connections that are leased or being made.", |m| m.in_use as f64),
    ("waiting", Gauge, "Callers that wait for their turn.", |m| m.waiting as f64),
    ("connected", Counter, "Connections made.", |m| m.connected as f64),
    ("reused", Counter, "Leases of a connection that had lain idle.", |m| m.reused as f64),
    ("failed", Counter, "Calls that got no connection.", |m| m.failed as f64),
];

impl Collector for Exporter {
    fn encode(&self, mut out: DescriptorEncoder<'_>) -> fmt::Result {
        let exported = lock(&self.0);
        let read_loop = |it: EventLoop| (vec![label("loop", it.name())], it.metrics());
        let loops = exported.groups.iter().flat_map(|group| group.loops());
        let loops: Vec<_> = loops.map(read_loop).collect();
        let servers: Vec<_> = (exported.servers.iter())
            .filter_map(|(labels, read)| Some((labels.clone(), read()?)))
            .collect();
        let pools: Vec<_> = (exported.pools.iter())
            .filter_map(|(labels, pool)| Some((labels.clone(), pool.upgrade()?.read())))
            .collect();
        drop(exported);

        encode_families(&mut out, "loop", OF_LOOPS, &loops)?;
        encode_closes(&mut out, "loop", Metrics::closes, &loops)?;
        encode_families(&mut out, "server", OF_SERVERS, &servers)?;
        encode_closes(&mut out, "server", ServerMetrics::closes, &servers)?;
        encode_families(&mut out, "pool", OF_POOLS, &pools)
    }
}

fn encode_families<M>(
    out: &mut DescriptorEncoder<'_>,
    subject: &str,
    families: &[Family<M>],
    readings: &[(Labels, M)],
) -> fmt::Result {
    for (name, kind, help, value) in families.iter().filter(|_| !readings.is_empty()) {
        let name = format!("loopgroup_{subject}_{name}");
        let mut family = out.encode_descriptor(&name, help, None, *kind)?;
        for (labels, reading) in readings {
            let mut series = family.encode_family(labels)?;
            match kind {
                Counter => series.encode_counter::<Labels, _, u64>(&value(reading), None)?,
                _ => series.encode_gauge(&value(reading))?,
            }
        }
    }
    Ok(())
}

fn encode_closes<M>(
    out: &mut DescriptorEncoder<'_>,
    subject: &str,
    closes: fn(&M, CloseReason) -> u64,
    readings: &[(Labels, M)],
) -> fmt::Result {
    let by_reason = readings.iter().flat_map(|(labels, reading)| {
        CloseReason::ALL.map(|reason| {
            let labels = [&labels[..], &[label("reason", reason.name())]].concat();
            (labels, closes(reading, reason))
        })
    });
    let family: Family<u64> = ("closes", Counter, "Connections closed.", |it| *it as f64);
    encode_families(out, subject, &[family], &by_reason.collect::<Vec<_>>())
}

impl fmt::Debug for Exporter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Exporter").finish_non_exhaustive()
    }
}
