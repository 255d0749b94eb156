//! The rules for one client.

use std::collections::{HashMap, HashSet};
use std::io;
use std::time::Duration;

use loopgroup::net::ChannelId;
use loopgroup::pipeline::{Context, Handler, Idle, Next, TimerId, UserEvent};
use loopgroup::task::yield_now;
use mqtt_proto::v3::{
    Connack, Connect, ConnectReturnCode, Packet, Publish, Suback, Subscribe, SubscribeReturnCode,
};
use mqtt_proto::{ClientId, Error, QoS, QosPid, TopicFilter};

use crate::broker::Broker;
use crate::wire::violation;

pub(crate) const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_SUBSCRIPTIONS: usize = 1000;

/// Drops a client that does not connect in time, or is silent for longer than it said it would be.
#[derive(Default)]
pub(crate) struct Liveness {
    awaiting_connect: Option<TimerId>,
}

struct NoConnect;

impl Handler<Packet, Packet> for Liveness {
    type Out = Packet;

    async fn on_active(&mut self, ctx: &Context<Packet>) -> io::Result<()> {
        self.awaiting_connect = Some(ctx.set_timer(CONNECT_TIMEOUT, NoConnect));
        Ok(())
    }

    async fn on_message(
        &mut self,
        packet: Packet,
        ctx: &Context<Packet>,
        next: &mut impl Next<Packet>,
    ) -> io::Result<()> {
        if let Packet::Connect(connect) = &packet
            && let Some(timer) = self.awaiting_connect.take()
        {
            ctx.cancel_timer(timer);
            let keep_alive = Duration::from_secs(connect.keep_alive.into());
            ctx.set_idle_event(Idle::Reader, keep_alive * 3 / 2);
        }
        next.send(packet).await
    }

    async fn on_event(
        &mut self,
        event: &mut UserEvent,
        ctx: &Context<Packet>,
        _: &mut impl Next<Packet>,
    ) -> io::Result<()> {
        if event.is::<NoConnect>() {
            ctx.abort();
        }
        Ok(())
    }

    async fn on_idle(
        &mut self,
        _: Idle,
        ctx: &Context<Packet>,
        _: &mut impl Next<Packet>,
    ) -> io::Result<()> {
        ctx.abort();
        Ok(())
    }

    async fn on_error(&mut self, error: io::Error, ctx: &Context<Packet>) -> io::Result<()> {
        let cause = error.get_ref().and_then(|cause| cause.downcast_ref());
        match cause {
            Some(Error::InvalidProtocol(..) | Error::UnexpectedProtocol(_))
                if self.awaiting_connect.is_some() =>
            {
                ctx.write_and_close(connack(ConnectReturnCode::UnacceptableProtocolVersion))
            }
            _ => Err(error),
        }
    }
}

fn connack(code: ConnectReturnCode) -> Connack {
    let session_present = false;
    Connack::new(session_present, code)
}

pub(crate) struct Session<'a> {
    broker: &'a Broker,
    /// None until the CONNECT.
    client: Option<(ClientId, ChannelId)>,
    filters: HashSet<TopicFilter>,
}

impl<'a> Session<'a> {
    pub(crate) fn new(broker: &'a Broker) -> Self {
        Self {
            broker,
            client: None,
            filters: HashSet::new(),
        }
    }

    pub(crate) async fn handle(&mut self, packet: Packet, ctx: &Context<Packet>) -> io::Result<()> {
        let Some((name, channel)) = &self.client else {
            return match packet {
                Packet::Connect(connect) => self.connect(connect, ctx).await,
                _ => Err(violation("the first packet is not a CONNECT")),
            };
        };
        match packet {
            Packet::Publish(publish) => self.publish(publish, ctx).await,
            Packet::Puback(_) => Ok(()),
            Packet::Subscribe(subscribe) => self.subscribe(subscribe, ctx).await,
            Packet::Unsubscribe(unsubscribe) => {
                for filter in &unsubscribe.topics {
                    self.filters.remove(filter);
                    self.broker.unsubscribe(filter, *channel);
                }
                ctx.write(Packet::Unsuback(unsubscribe.pid)).await
            }
            Packet::Pingreq => ctx.write(Packet::Pingresp).await,
            Packet::Disconnect => {
                let _unpublished_will = self.broker.leave(name, *channel);
                ctx.close();
                Ok(())
            }
            other => Err(violation(format!("unexpected {:?}", other.get_type()))),
        }
    }

    async fn connect(&mut self, connect: Connect, ctx: &Context<Packet>) -> io::Result<()> {
        if (connect.last_will.as_ref()).is_some_and(|will| will.topic_name.is_empty()) {
            return Err(violation("the will's topic is empty"));
        }
        if connect.password.is_some() && connect.username.is_none() {
            return Err(violation("a password has no user name"));
        }
        let channel = ctx.info().id();
        let name = match &*connect.client_id {
            // No valid name has a NUL.
            "" if connect.clean_session => format!("\0{channel}").into(),
            name if name.is_empty() || name.contains('\0') => {
                return ctx.write_and_close(connack(ConnectReturnCode::IdentifierRejected));
            }
            _ => connect.client_id,
        };
        self.client = Some((name.clone(), channel));
        (self.broker.join(name, ctx.handle(), connect.last_will)).await;
        ctx.write(connack(ConnectReturnCode::Accepted)).await
    }

    async fn publish(&self, publish: Publish, ctx: &Context<Packet>) -> io::Result<()> {
        let receipt = match publish.qos_pid {
            _ if publish.topic_name.is_empty() => return Err(violation("the topic is empty")),
            QosPid::Level0 if publish.dup => return Err(violation("QoS 0 has no duplicates")),
            QosPid::Level0 => None,
            QosPid::Level1(pid) => Some(Packet::Puback(pid)),
            QosPid::Level2(_) => return Err(violation("this broker has no QoS 2")),
        };
        self.broker.publish(publish).await;
        match receipt {
            Some(receipt) => ctx.write(receipt).await,
            None => Ok(()),
        }
    }

    async fn subscribe(&mut self, subscribe: Subscribe, ctx: &Context<Packet>) -> io::Result<()> {
        let (mut codes, mut granted, client) = (Vec::new(), HashMap::new(), ctx.handle());
        for (filter, qos) in subscribe.topics {
            if (filter.split('/')).any(|level| level.len() > 1 && level.contains(['+', '#'])) {
                return Err(violation("a wildcard is not a whole level"));
            }
            if self.filters.len() >= MAX_SUBSCRIPTIONS && !self.filters.contains(&filter) {
                codes.push(SubscribeReturnCode::Failure);
                continue;
            }
            let qos = qos.min(QoS::Level1);
            self.filters.insert(filter.clone());
            codes.push(qos.into());
            granted.insert(filter, qos);
        }
        for (filter, qos) in &granted {
            self.broker.subscribe(filter, *qos, client.clone());
        }
        ctx.write(Suback::new(subscribe.pid, codes)).await?;
        for (filter, qos) in granted {
            for topic in self.broker.retained_topics(&filter) {
                // Looked up late and sent as live ones are, so that it cannot follow a newer one.
                if let Some(retained) = self.broker.retained(&topic, qos) {
                    client.write(retained).await?;
                }
            }
            // Each filter is held against every retained topic, which takes a while.
            yield_now().await;
        }
        Ok(())
    }

    /// Unless the client has said DISCONNECT, this publishes its will.
    pub(crate) async fn end(self) {
        let Some((name, channel)) = self.client else {
            return;
        };
        for filter in &self.filters {
            self.broker.unsubscribe(filter, channel);
        }
        if let Some(will) = self.broker.leave(&name, channel) {
            self.broker.publish_will(will).await;
        }
    }
}
