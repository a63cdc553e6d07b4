//! A session's one listener in a network namespace, behind which lie its API and its gateway.

use std::rc::Rc;

use tokio::{net::TcpListener, task::JoinSet};

use crate::{
    api::{self, Flows},
    gateway::{self, Door},
    resolver,
};

const AT_ONCE: usize = 512;

pub async fn receive(listener: TcpListener, flows: Rc<Flows>, door: Option<Door>, session: String) {
    let mut connections = JoinSet::new();
    loop {
        let stream = resolver::accept(&listener, &mut connections, AT_ONCE).await;
        match gateway::dialled_port(&stream).zip(door.clone()) {
            Some((port, door)) => connections.spawn_local(door.serve(stream, port)),
            None => {
                connections.spawn_local(api::serve_session(flows.clone(), stream, session.clone()))
            }
        };
    }
}
