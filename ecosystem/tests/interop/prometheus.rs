//! The exporter of metrics.

use std::collections::HashSet;
use std::sync::mpsc;

use futures::FutureExt;
use loopgroup::Pool;
use loopgroup::interop::prometheus026::Exporter;
use loopgroup::interop::prometheus026::prometheus_client::encoding::text::encode;
use loopgroup::interop::prometheus026::prometheus_client::registry::Registry;
use loopgroup::net::{Channel, TcpChannel};

use crate::fixtures::*;
use crate::support::{eventually, run};

fn value(exporter: &Exporter, series: &str) -> Option<f64> {
    let (text, start) = (exporter.to_text(), format!("loopgroup_{series} "));
    let value = text.lines().find_map(|line| line.strip_prefix(&start));
    value.map(|value| value.parse().unwrap())
}

#[test]
fn a_scrape_has_each_series_once_under_its_type_and_fits_in_a_registry_of_ones_own() {
    run(async {
        let (workers, exporter) = (named_group("worker", 2), Exporter::new());
        assert_eq!(exporter.to_text(), "# EOF\n");
        let server = listen(&workers, async |_| Ok(())).await;
        for name in ["web", "web", "a\"b\\c\n"] {
            exporter.add_group(&workers);
            exporter.add_server(name, &server);
        }
        let (mut registry, mut text) = (Registry::default(), String::new());
        registry.register_collector(Box::new(exporter.clone()));
        encode(&mut text, &registry).unwrap();

        let (mut seen, mut family) = (HashSet::new(), String::new());
        for line in text.lines().filter(|line| !line.starts_with("# HELP")) {
            match line.split(' ').collect::<Vec<_>>()[..] {
                ["#", "TYPE", name, kind] => {
                    let suffix = if kind == "counter" { "_total" } else { "" };
                    family = format!("{name}{suffix}{{");
                    assert!(seen.insert(name), "{line}");
                }
                ["#", "EOF"] => {}
                [series, value] => {
                    assert!(series.starts_with(&family) && seen.insert(series), "{line}");
                    assert!(value.parse::<f64>().unwrap() >= 0.0, "{line}");
                }
                _ => panic!("{line}"),
            }
        }
        assert!(seen.contains(r#"loopgroup_loop_cpu_seconds_total{loop="worker-1"}"#));
        assert!(seen.contains(r#"loopgroup_server_open{server="a\"b\\c\n"}"#));
        server.close().await;
    });
}

#[test]
fn closes_are_exported_by_reason_and_nothing_is_kept_running() {
    run(async {
        let (workers, exporter) = (named_group("worker", 1), Exporter::new());
        let server = listen(&workers, async |channel| {
            let _: () = channel.info().abort();
            Ok(())
        })
        .await;
        exporter.add_group(&workers);
        exporter.add_server("web", &server);
        if let Ok(client) = TcpChannel::connect(server.local_addr()).await {
            read_rest(client).await;
        }
        eventually("it closes", || server.metrics().open == 0);
        for (series, expected) in [
            (r#"server_accepted_total{server="web"}"#, 1.0),
            (r#"server_closes_total{server="web",reason="aborted"}"#, 1.0),
            (
                r#"server_closes_total{server="web",reason="peer_reset"}"#,
                0.0,
            ),
            (
                r#"loop_closes_total{loop="worker-0",reason="aborted"}"#,
                1.0,
            ),
        ] {
            assert_eq!(value(&exporter, series), Some(expected), "{series}");
        }
        let terminated = workers.terminated();
        server.close().await;
        drop((server, workers));
        terminated.await.unwrap();
        assert!(!exporter.to_text().contains("loopgroup_server"));
    });
}

#[test]
fn a_stuck_loop_does_not_hold_up_a_scrape() {
    let (workers, exporter) = (named_group("worker", 1), Exporter::new());
    let ((_release, released), (enter, entered)) = (mpsc::channel::<()>(), mpsc::channel());
    workers.submit(move || (enter.send(()), released.recv()));
    entered.recv().unwrap();
    exporter.add_group(&workers);
    let tasks = value(&exporter, r#"loop_tasks{loop="worker-0"}"#);
    assert_eq!(tasks, Some(1.0));
}

#[test]
fn a_pools_counters_follow_its_leases_and_go_with_it() {
    run(async {
        let keep_open = async |channel| {
            let _: () = drop(read_rest(channel).await);
            Ok(())
        };
        let server = listen(&named_group("worker", 1), keep_open).await;
        let addr = server.local_addr();
        let connect = async move |is_up: bool| match is_up {
            true => TcpChannel::connect(addr).await,
            false => Err(std::io::ErrorKind::ConnectionRefused.into()),
        };
        let (pool, exporter) = (
            Pool::builder(connect).max_connections(1).build(),
            Exporter::new(),
        );
        exporter.add_pool("db", &pool);
        let read = || {
            let names = [
                "idle",
                "in_use",
                "waiting",
                "connected_total",
                "reused_total",
                "failed_total",
            ];
            let series = names.map(|name| format!(r#"pool_{name}{{pool="db",loop="block_on"}}"#));
            series.map(|series| value(&exporter, &series).unwrap() as u64)
        };
        let (lease, mut next) = (
            pool.acquire(true).await.unwrap(),
            pool.acquire(true).boxed_local(),
        );
        assert!(futures::poll!(&mut next).is_pending());
        assert_eq!(read(), [0, 1, 1, 1, 0, 0]);
        lease.release();
        next.await.unwrap().release();
        assert!(pool.acquire(false).await.is_err());
        assert_eq!(read(), [1, 0, 0, 1, 1, 1]);
        drop(pool);
        assert!(!exporter.to_text().contains("loopgroup_pool"));
        server.close().await;
    });
}
