//! The API on the admin socket: HTTP and JSON under `/v1`.

use std::{convert::Infallible, rc::Rc, time::Duration};

use anyhow::{Context as _, Result, anyhow, bail};
use http_body_util::{BodyExt as _, Full};
use hyper::{
    Method, Request, Response, StatusCode,
    body::{Bytes, Incoming},
    server::conn::http1,
    service::service_fn,
};
use hyper_util::rt::TokioIo;
use pass_common::{abi::Handle, pass};
use serde::{Serialize, de::DeserializeOwned};
use tokio::{
    net::{UnixListener, UnixStream},
    task::{spawn_blocking, spawn_local},
};

use crate::{
    engine::{Jobs, Presented},
    kernel::Table,
    plan::Planner,
    protocol::*,
    sys::cgroup,
};

/// Far above a session with thousands of grants.
const MAX_BODY: usize = 8 << 20;

/// What the API needs from the rest of the daemon, besides the engine.
pub trait Node: 'static {
    /// Returns once the resolver has taken up all that the engine has done so far.
    async fn catch_up(&self);
    /// Returns once the session's closed sockets have sent what they hold, or have stopped trying.
    async fn drain(&self, session: Handle);
    fn malformed_dns(&self) -> u64;
}

pub struct Api<N> {
    planner: Planner,
    cgroups: Table<u64, Handle>,
    jobs: Jobs,
    node: Rc<N>,
}

impl<N: Node> Api<N> {
    pub fn new(planner: Planner, jobs: Jobs, node: Rc<N>) -> Result<Rc<Self>> {
        Ok(Rc::new(Self { cgroups: planner.kernel.table("CGROUPS")?, planner, jobs, node }))
    }

    pub async fn serve(self: Rc<Self>, listener: UnixListener) {
        loop {
            match listener.accept().await {
                Ok((stream, _)) => drop(spawn_local(self.clone().converse(stream))),
                Err(error) => {
                    tracing::warn!("cannot accept on the admin socket: {error}");
                    tokio::time::sleep(Duration::from_millis(100)).await;
                }
            }
        }
    }

    async fn converse(self: Rc<Self>, stream: UnixStream) {
        let caller = self.caller(&stream);
        let respond = |request| async {
            let (status, body) = match &caller {
                Err(error) => failure(StatusCode::FORBIDDEN, anyhow!("{error}")),
                Ok(pid) => match self.route(request, *pid).await {
                    Ok(Some(body)) => (StatusCode::OK, body),
                    Ok(None) => failure(
                        StatusCode::NOT_FOUND,
                        anyhow!("the API has no such method and path"),
                    ),
                    Err(error) => failure(StatusCode::BAD_REQUEST, error),
                },
            };
            let response =
                Response::builder().status(status).header("content-type", "application/json");
            Ok::<_, Infallible>(
                response.body(Full::new(Bytes::from(body))).expect("the header is valid"),
            )
        };
        let _ =
            http1::Builder::new().serve_connection(TokioIo::new(stream), service_fn(respond)).await;
    }

    /// The calling process. It must be root, and in no session: `--network-only` lets one connect.
    fn caller(&self, stream: &UnixStream) -> Result<u32> {
        let credentials = stream.peer_cred()?;
        let pid = credentials
            .pid()
            .filter(|_| credentials.uid() == 0)
            .context("only root may use the admin socket")?;
        let path = self
            .planner
            .kernel
            .hierarchy
            .of_process(pid)
            .context("cannot tell which cgroup the caller is in")?;
        let cgroups = path
            .ancestors()
            .take_while(|path| path.starts_with(&self.planner.kernel.hierarchy.mount));
        if cgroups.filter_map(cgroup::id).any(|id| self.cgroups.get(id).is_some()) {
            bail!("no session may use the admin socket; run this outside the session");
        }
        Ok(pid as u32)
    }

    async fn route(&self, request: Request<Incoming>, caller: u32) -> Result<Option<Vec<u8>>> {
        let (head, body) = request.into_parts();
        let (jobs, path) = (&self.jobs, head.uri.path());
        // A pass that is too large gets its reason code, like any other that is malformed.
        let body = read(body, if path == PRESENT { pass::MAX_SIZE } else { MAX_BODY }).await?;
        match (head.method, path) {
            (Method::GET, STATUS) => {
                let malformed_dns = self.node.malformed_dns();
                json(jobs.call(move |engine| engine.status(malformed_dns)).await?)
            }
            (Method::GET, SESSIONS) => json(jobs.call(|engine| engine.list_sessions()).await?),
            (Method::POST, SESSIONS) => {
                let (request, planner) = (parse(&body)?, self.planner.clone());
                let (plan, request) =
                    spawn_blocking(move || (planner.plan_session(&request), request)).await?;
                let session =
                    jobs.call(move |engine| engine.open_session(request, plan?, caller)).await??;
                self.node.catch_up().await;
                json(session)
            }
            (Method::POST, SHOW_SESSION) => {
                let NameSession { session } = parse(&body)?;
                json(jobs.call(move |engine| engine.show_session(&session)).await??)
            }
            (Method::POST, CLOSE_SESSION) => json(self.close_session(parse(&body)?).await?),
            (Method::POST, ISSUE) => {
                let request = parse(&body)?;
                json(jobs.call(move |engine| engine.issue(request)).await??)
            }
            (Method::POST, PRESENT) => {
                let query = form_urlencoded::parse(head.uri.query().unwrap_or_default().as_bytes());
                let session =
                    query.into_owned().find(|(key, _)| key == "session").map(|(_, name)| name);
                let verdict = self.present(body.into(), session).await?;
                self.node.catch_up().await;
                json(verdict)
            }
            (Method::POST, REVOKE) => {
                let revoked = parse(&body)?;
                json(RevokedGrants {
                    grants: jobs.call(move |engine| engine.revoke(revoked)).await??,
                })
            }
            (Method::POST, SYNC) => json(jobs.call(|engine| engine.sync()).await?),
            _ => Ok(None),
        }
    }

    async fn present(&self, pass: Bytes, session: Option<String>) -> Result<Verdict> {
        let mut plan = None;
        loop {
            let (pass, session, planner) = (pass.clone(), session.clone(), self.planner.clone());
            match self
                .jobs
                .call(move |engine| engine.present(&pass, session.as_deref(), plan))
                .await?
            {
                Presented::Decided(verdict) => return Ok(verdict),
                Presented::NeedsPlan(subject) => {
                    plan = Some(spawn_blocking(move || planner.plan(&subject)).await?)
                }
            }
        }
    }

    async fn close_session(&self, CloseSession { session, drain }: CloseSession) -> Result<Closed> {
        let name = session.clone();
        if drain
            && let Some(sender) =
                self.jobs.call(move |engine| engine.sending_session(&name)).await?
        {
            self.node.drain(sender).await;
        }
        self.jobs.call(move |engine| engine.close_session(&session)).await?
    }
}

/// Stops reading once the body is past `limit`.
async fn read(mut body: Incoming, limit: usize) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    while bytes.len() <= limit
        && let Some(frame) = body.frame().await
    {
        bytes.extend_from_slice(&frame?.into_data().unwrap_or_default());
    }
    Ok(bytes)
}

fn parse<T: DeserializeOwned>(body: &[u8]) -> Result<T> {
    anyhow::ensure!(body.len() <= MAX_BODY, "a request may not be larger than 8 MiB");
    serde_json::from_slice(body).context("the request is malformed")
}

fn json(reply: impl Serialize) -> Result<Option<Vec<u8>>> {
    Ok(Some(serde_json::to_vec(&reply)?))
}

fn failure(status: StatusCode, error: anyhow::Error) -> (StatusCode, Vec<u8>) {
    (status, serde_json::to_vec(&Failure::from(error)).expect("a failure is plain JSON"))
}
