//! A session's one listener in a network namespace, behind which lie its API and its gateway.

use std::{rc::Rc, time::Duration};

use tokio::{net::TcpListener, task::JoinSet, time::sleep};

use crate::{
    api::{self, Flows},
    gateway::{self, Door},
};

const AT_ONCE: usize = 512;

pub async fn receive(listener: TcpListener, flows: Rc<Flows>, door: Option<Door>, session: String) {
    let mut connections = JoinSet::new();
    loop {
        while connections.try_join_next().is_some() {}
        if connections.len() >= AT_ONCE {
            connections.join_next().await;
        }
        let Ok((stream, _)) = listener.accept().await else {
            sleep(Duration::from_millis(100)).await;
            continue;
        };
        let _ = crate::resolver::take_over(&stream);
        match gateway::dialled_port(&stream).zip(door.clone()) {
            Some((port, door)) => connections.spawn_local(door.serve(stream, port)),
            None => {
                connections.spawn_local(api::serve_session(flows.clone(), stream, session.clone()))
            }
        };
    }
}
