//! The admin socket. Root can do everything here, an approver what its key signs, and a member of
//! the group what concerns sessions of their own.

use std::{cell::RefCell, os::fd::AsFd as _, rc::Rc, time::Duration};

use anyhow::{Context as _, Result, bail};
use hyper::Method;
use pass_common::abi::Handle;
use tokio::{
    net::{UnixListener, UnixStream},
    task::spawn_local,
};

use super::{Call, Flows, Forbidden, PATIENCE, Reply, converse, json, member::Caller, session};
use crate::{
    fleet::Fleet,
    kernel::Table,
    protocol::*,
    sys::{account, cgroup},
};

/// Far above a session with thousands of grants and the largest mandate.
const MAX_BODY: usize = 16 << 20;
const MAX_MEMBERS_BODY: usize = 1 << 20;
/// Connections that are not root's: in all, and of one user, who so cannot lock approvers out.
const GUESTS: usize = 128;
const GUESTS_PER_USER: usize = 8;

/// What the API needs from the rest of the daemon, besides the engine.
pub trait Node: 'static {
    /// Returns once the session's closed sockets have sent what they hold, or have stopped trying.
    async fn drain(&self, session: Handle);
    fn malformed_dns(&self) -> u64;
}

pub struct Admin<N> {
    pub(super) flows: Rc<Flows>,
    pub(super) fleet: Option<Rc<Fleet>>,
    cgroups: Table<u64, Handle>,
    node: Rc<N>,
}

/// A guest's place in the list of connected users.
struct Seat(Rc<RefCell<Vec<u32>>>, u32);

impl Seat {
    fn take(guests: &Rc<RefCell<Vec<u32>>>, stream: &UnixStream) -> Option<Self> {
        let (uid, mut seated) = (stream.peer_cred().ok()?.uid(), guests.borrow_mut());
        let own = seated.iter().filter(|other| **other == uid).count();
        (seated.len() < GUESTS && own < GUESTS_PER_USER).then(|| {
            seated.push(uid);
            Self(guests.clone(), uid)
        })
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        let mut seated = self.0.borrow_mut();
        if let Some(index) = seated.iter().position(|uid| *uid == self.1) {
            seated.swap_remove(index);
        }
    }
}

impl<N: Node> Admin<N> {
    pub fn new(flows: Rc<Flows>, fleet: Option<Rc<Fleet>>, node: Rc<N>) -> Result<Rc<Self>> {
        Ok(Rc::new(Self { cgroups: flows.planner.kernel.table("CGROUPS")?, flows, fleet, node }))
    }

    pub async fn serve(self: Rc<Self>, listener: UnixListener) {
        let guests = Rc::new(RefCell::new(Vec::new()));
        loop {
            let stream = match listener.accept().await {
                Ok((stream, _)) => stream,
                Err(error) => {
                    tracing::warn!("cannot accept on the admin socket: {error}");
                    tokio::time::sleep(Duration::from_millis(100)).await;
                    continue;
                }
            };
            let (admin, caller) =
                (self.clone(), self.caller(&stream).map_err(|error| error.to_string()));
            if let Ok(Some(pid)) = caller {
                spawn_local(converse(stream, MAX_BODY, async move |call| {
                    admin.route_root(call, pid).await
                }));
            } else if let Some(seat) = Seat::take(&guests, &stream) {
                spawn_local(tokio::time::timeout(
                    PATIENCE,
                    admin.serve_guest(stream, caller.err(), seat.into()),
                ));
            }
        }
    }

    async fn serve_guest(
        self: Rc<Self>,
        stream: UnixStream,
        refusal: Option<String>,
        seat: Rc<Seat>,
    ) -> Result<()> {
        let (peer, groups) = (stream.peer_cred()?, account::peer_groups(stream.as_fd())?);
        let group = self.flows.planner.config.borrow().group.clone();
        let member = self.flows.plan(move |_| Caller::if_member(&group, peer, groups)).await?;
        let limit = if member.is_some() { MAX_MEMBERS_BODY } else { 64 << 10 };
        let route = async |call: Call| match (&refusal, member.clone()) {
            (Some(refusal), _) => Err(Forbidden(refusal.clone()).into()),
            (None, None) => self.route_guest(call).await,
            (None, Some(member)) => {
                // Work goes on after a hang-up, so it keeps the seat until it is done.
                let (admin, seat) = (self.clone(), seat.clone());
                spawn_local(async move {
                    let _seat = seat;
                    admin.route_member(call, &member).await
                })
                .await?
            }
        };
        converse(stream, limit, route).await;
        Ok(())
    }

    /// The calling process, if it is root's. It must be in no session: `--network-only` lets one connect.
    fn caller(&self, stream: &UnixStream) -> Result<Option<u32>> {
        let (credentials, hierarchy) = (stream.peer_cred()?, &self.flows.planner.kernel.hierarchy);
        let pid = credentials.pid().unwrap_or(0);
        let path =
            hierarchy.of_process(pid).context("cannot tell which cgroup the caller is in")?;
        let cgroups = path.ancestors().take_while(|path| path.starts_with(&hierarchy.mount));
        if cgroups.filter_map(cgroup::id).any(|id| self.cgroups.get(id).is_some()) {
            bail!("no session may use the admin socket; run this outside the session");
        }
        Ok((credentials.uid() == 0).then_some(pid as u32))
    }

    pub(super) async fn route_guest(&self, call: Call) -> Reply {
        match (&call.method, &*call.path) {
            (&Method::POST, REVIEWS) => {
                let signed = call.parse()?;
                let own =
                    self.flows.jobs.call(move |engine| engine.list_reviews(Some(signed))).await??;
                self.with_others_reviews(own).await
            }
            (&Method::POST, RULINGS) => {
                // Anyone can call this, so the signature is checked before etcd is troubled.
                let signed = call.parse()?;
                let signed = self
                    .flows
                    .jobs
                    .call(move |engine| engine.check_ruler(&signed).map(|()| signed))
                    .await??;
                match self.forward_if_remote(&call).await? {
                    None => json(self.flows.rule(Ruled::Signed(signed)).await?),
                    answer => Ok(answer),
                }
            }
            _ => {
                let group = self.flows.planner.config.borrow().group.clone();
                let why = format!(
                    "only root may do this; run it with sudo, or as an approver give --key. \
                    Members of the group {group} need neither for sessions of their own, \
                    once they have logged in anew"
                );
                Err(Forbidden(why).into())
            }
        }
    }

    pub(super) async fn route(&self, call: Call, caller: u32) -> Reply {
        let (flows, jobs) = (&*self.flows, &self.flows.jobs);
        /// Has the engine take the request.
        macro_rules! to_engine {
            ($method:ident) => {{
                let request = call.parse()?;
                json(flows.settled(jobs.call(move |engine| engine.$method(request)).await??).await)
            }};
        }
        match (&call.method, &*call.path) {
            (&Method::GET, STATUS) => {
                let malformed_dns = self.node.malformed_dns();
                json(jobs.call(move |engine| engine.status(malformed_dns)).await?)
            }
            (&Method::GET, SESSIONS) => json(jobs.call(|engine| engine.list_sessions()).await?),
            (&Method::POST, SESSIONS) => json(flows.open_session(call.parse()?, caller).await?),
            (&Method::POST, UPDATE_SESSION) => json(flows.update_session(call.parse()?).await?),
            (&Method::POST, CLOSE_SESSION) => json(self.close_session(call.parse()?).await?),
            (&Method::POST, ISSUE) => to_engine!(issue),
            (&Method::POST, REVOKE) => to_engine!(revoke),
            (&Method::POST, RESUME) => json(flows.resume(call.parse()?).await?),
            (&Method::GET, CREDENTIALS) => {
                json(jobs.call(|engine| engine.list_credentials()).await?)
            }
            (&Method::POST, CREDENTIALS) => to_engine!(add_credential),
            (&Method::POST, PRICES) => to_engine!(state_price),
            (&Method::GET, REVIEWS) => json(jobs.call(|engine| engine.list_reviews(None)).await??),
            (&Method::POST, REVIEWS | RULINGS) => self.route_guest(call).await,
            (&Method::POST, OWN_RULINGS) => {
                json(flows.rule(Ruled::ByAccount("root".into(), call.parse()?)).await?)
            }
            (&Method::POST, SYNC) => json(jobs.call(|engine| engine.sync()).await?),
            _ => {
                let name = call.parameter("session");
                session::route(flows, call, name).await
            }
        }
    }

    pub(super) async fn close_session(
        &self,
        CloseSession { session, drain }: CloseSession,
    ) -> Result<Denials> {
        let (jobs, name) = (&self.flows.jobs, session.clone());
        if drain
            && let Some(sender) = jobs.call(move |engine| engine.sending_session(&name)).await?
        {
            self.node.drain(sender).await;
        }
        Ok(self
            .flows
            .settled(jobs.call(move |engine| engine.close_session(&session)).await??)
            .await)
    }
}
