//! What the clients of all loops share.

use std::collections::HashMap;
use std::sync::{Mutex, MutexGuard, PoisonError};

use loopgroup::net::ChannelId;
use loopgroup::pipeline::{ChannelHandle, ChannelSet};
use mqtt_proto::v3::{LastWill, Packet, Publish};
use mqtt_proto::{ClientId, Pid, QoS, QosPid, TopicFilter, TopicName};

/// A subscriber that does not read is disconnected when this many bytes wait for it.
const MAX_BACKLOG: usize = 4 << 20;
/// Beyond this many bytes, a message that is to be retained is only passed on.
const MAX_RETAINED: usize = 64 << 20;

#[derive(Default)]
pub(crate) struct Broker(Mutex<State>);

#[derive(Default)]
struct State {
    clients: HashMap<ClientId, (ChannelHandle<Packet>, Option<LastWill>)>,
    /// Each publication is held against every filter. A broker for very many would keep a tree.
    subscribers: HashMap<(TopicFilter, QoS), ChannelSet<Packet>>,
    retained: HashMap<TopicName, Publish>,
    retained_bytes: usize,
}

impl Broker {
    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Takes the name over from any client that has it.
    pub(crate) async fn join(
        &self,
        name: ClientId,
        client: ChannelHandle<Packet>,
        will: Option<LastWill>,
    ) {
        let Some((old, will)) = self.state().clients.insert(name, (client, will)) else {
            return;
        };
        old.abort();
        // Now, so that it cannot come after what the new client publishes.
        if let Some(will) = will {
            self.publish_will(will).await;
        }
    }

    /// Gives up the name and returns the will, unless they have been taken over.
    pub(crate) fn leave(&self, name: &ClientId, channel: ChannelId) -> Option<LastWill> {
        let clients = &mut self.state().clients;
        let is_own = clients.get(name)?.0.info().id() == channel;
        is_own.then(|| clients.remove(name))??.1
    }

    /// Replaces any subscription of this client's with the same filter.
    pub(crate) fn subscribe(&self, filter: &TopicFilter, qos: QoS, client: ChannelHandle<Packet>) {
        let size_of = |packet: &Packet| packet.encode_len().unwrap_or(MAX_BACKLOG);
        let (mut state, channel) = (self.state(), client.info().id());
        let set = state.subscribers.entry((filter.clone(), qos));
        let new_set = || {
            let set = ChannelSet::new();
            set.set_byte_limit(MAX_BACKLOG, size_of);
            set
        };
        set.or_insert_with(new_set).insert(client);
        let other = if qos == QoS::Level0 {
            QoS::Level1
        } else {
            QoS::Level0
        };
        state.unsubscribe(filter, other, channel);
    }

    pub(crate) fn unsubscribe(&self, filter: &TopicFilter, channel: ChannelId) {
        let mut state = self.state();
        state.unsubscribe(filter, QoS::Level0, channel);
        state.unsubscribe(filter, QoS::Level1, channel);
    }

    pub(crate) fn retained_topics(&self, filter: &TopicFilter) -> Vec<TopicName> {
        let state = self.state();
        let matching = state.retained.keys().filter(|topic| matches(filter, topic));
        matching.cloned().collect()
    }

    pub(crate) fn retained(&self, topic: &TopicName, qos: QoS) -> Option<Publish> {
        Some(delivery(self.state().retained.get(topic)?, qos, true))
    }

    /// A client gets one copy for each of its filters that matches.
    pub(crate) async fn publish(&self, publish: Publish) {
        let audience: Vec<_> = {
            let mut state = self.state();
            if publish.retain {
                state.retain(&publish);
            }
            let matching = (state.subscribers.iter())
                .filter(|((filter, _), _)| matches(filter, &publish.topic_name));
            matching
                .map(|((_, qos), set)| (*qos, set.clone()))
                .collect()
        };
        for (qos, set) in audience {
            set.broadcast(delivery(&publish, qos, false)).await;
        }
    }

    pub(crate) async fn publish_will(&self, will: LastWill) {
        let mut publish = Publish::new(unnumbered(will.qos), will.topic_name, will.message);
        publish.retain = will.retain;
        self.publish(publish).await;
    }
}

impl State {
    fn unsubscribe(&mut self, filter: &TopicFilter, qos: QoS, channel: ChannelId) {
        let key = (filter.clone(), qos);
        if let Some(set) = self.subscribers.get(&key) {
            set.remove(channel);
            if set.is_empty() {
                self.subscribers.remove(&key);
            }
        }
    }

    /// An empty payload clears the topic.
    fn retain(&mut self, publish: &Publish) {
        let size_of = |it: &Publish| size_of_val(it) + it.topic_name.len() + it.payload.len();
        let old = self.retained.remove(&publish.topic_name);
        self.retained_bytes -= old.as_ref().map_or(0, size_of);
        if !publish.payload.is_empty() && self.retained_bytes < MAX_RETAINED {
            self.retained_bytes += size_of(publish);
            (self.retained).insert(publish.topic_name.clone(), publish.clone());
        }
    }
}

/// What a subscriber gets that asked for `qos`.
fn delivery(publish: &Publish, qos: QoS, retain: bool) -> Publish {
    Publish {
        dup: false,
        retain,
        qos_pid: unnumbered(qos.min(publish.qos_pid.qos())),
        ..publish.clone()
    }
}

fn unnumbered(qos: QoS) -> QosPid {
    match qos {
        QoS::Level0 => QosPid::Level0,
        QoS::Level1 | QoS::Level2 => QosPid::Level1(Pid::default()),
    }
}

/// `+` stands for one level, and `#` for any that are left. Neither stands for a leading `$`.
fn matches(filter: &str, topic: &str) -> bool {
    if topic.starts_with('$') && filter.starts_with(['+', '#']) {
        return false;
    }
    let (mut wanted, mut levels) = (filter.split('/'), topic.split('/'));
    loop {
        match (wanted.next(), levels.next()) {
            (Some("#"), _) | (None, None) => return true,
            (Some(wanted), Some(level)) if wanted == "+" || wanted == level => {}
            _ => return false,
        }
    }
}
