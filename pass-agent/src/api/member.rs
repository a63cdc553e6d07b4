//! What a member of the group may call. Each name of a session becomes the id of one of their own
//! before anything is done with it.

use std::{fs, path::PathBuf, sync::Arc};

use anyhow::{Context as _, Result, anyhow, ensure};
use hyper::Method;
use nix::unistd::{Group, Uid, User};
use pass_common::{
    mandate::Ceiling,
    record::{Account, CaFiles, Member, Mode, Opening},
    review::Ruling,
    state::is_members,
};
use tokio::{net::unix::UCred, sync::Semaphore};

use super::{Admin, Call, Forbidden, Node, Reply, json, session};
use crate::{
    environment, kernel, log,
    mandate_file::{self, Variables},
    plan::Planner,
    protocol::*,
    sys::{self, process},
};

/// Members' searches of the log take turns, so that together they take one CPU at most.
static SEARCHES: Semaphore = Semaphore::const_new(1);

#[derive(Clone)]
pub struct Caller {
    account: Account,
    home: PathBuf,
    pid: u32,
}

impl Caller {
    /// By the groups that the process has, as for a file. This can wait for a directory service.
    pub fn if_member(group: &str, peer: UCred, groups: Vec<u32>) -> Option<Self> {
        let wanted = Group::from_name(group).ok()??.gid.as_raw();
        let user = User::from_uid(Uid::from_raw(peer.uid())).ok()??;
        let is_member = peer.gid() == wanted || groups.contains(&wanted);
        let account = Account { name: user.name, uid: peer.uid(), gid: peer.gid(), groups };
        is_member.then_some(Self { account, home: user.dir, pid: peer.pid()? as u32 })
    }
}

impl<N: Node> Admin<N> {
    pub(super) async fn route_member(&self, call: Call, caller: &Caller) -> Reply {
        let (flows, jobs, uid) = (&*self.flows, &self.flows.jobs, caller.account.uid);
        let own = async |name: String| {
            jobs.call(move |engine| engine.members_session(uid, &name)).await?
        };
        match (&call.method, &*call.path) {
            (&Method::GET, STATUS) | (&Method::POST, SYNC) => self.route(call, caller.pid).await,
            (&Method::POST, REVIEWS | RULINGS) => self.route_guest(call).await,
            (&Method::GET, SESSIONS) => {
                let mut sessions = jobs.call(|engine| engine.list_sessions()).await?;
                sessions.retain(|session| is_members(&session.id, uid));
                json(sessions)
            }
            (&Method::POST, SESSIONS) => {
                let (request, member) = (call.parse()?, caller.clone());
                let request =
                    flows.plan(move |planner| under_ceiling(planner, request, member)).await??;
                json(flows.open_session(request, caller.pid).await?)
            }
            (&Method::POST, JOIN_SESSION) => {
                let (JoinSession { session, pid }, caller) = (call.parse()?, caller.clone());
                let (_, opening) = own(session).await?;
                json(flows.plan(move |planner| join(planner, &opening, &caller, pid)).await??)
            }
            (&Method::POST, UPDATE_SESSION) => {
                let request: UpdateSession = call.parse()?;
                let session = own(request.session).await?.0;
                // It would bring back what root has revoked.
                json(
                    flows
                        .update_session(UpdateSession { session, reinstate: false, ..request })
                        .await?,
                )
            }
            (&Method::POST, CLOSE_SESSION) => {
                let CloseSession { session, drain } = call.parse()?;
                json(
                    self.close_session(CloseSession { session: own(session).await?.0, drain })
                        .await?,
                )
            }
            (&Method::POST, ISSUE) => {
                let request: Issue = call.parse()?;
                let aggregate_key = request.aggregate_key.map(|key| format!("u{uid}-{key}"));
                let request =
                    Issue { session: own(request.session).await?.0, aggregate_key, ..request };
                json(jobs.call(move |engine| engine.issue(request)).await??)
            }
            (&Method::POST, REVOKE) => {
                let revoked = call.parse()?;
                let ended = jobs
                    .call(move |engine| engine.revoke(engine.members_revocation(uid, revoked)?))
                    .await??;
                json(flows.settled(ended).await)
            }
            (&Method::GET, REVIEWS) => {
                let mut reviews = jobs.call(|engine| engine.list_reviews(None)).await??;
                reviews.retain(|review| is_members(&review.item.session, uid));
                json(reviews)
            }
            (&Method::POST, OWN_RULINGS) => {
                let ruling: Ruling = call.parse()?;
                let id = ruling.review_id.clone();
                jobs.call(move |engine| engine.check_members_review(uid, &id)).await??;
                json(flows.rule(Ruled::ByAccount(caller.account.name.clone(), ruling)).await?)
            }
            (&Method::POST, RECEIPTS) => {
                let (query, _turn) = (call.parse()?, SEARCHES.acquire().await?);
                json(
                    flows
                        .plan(move |planner| log::members_page(&planner.paths.log(), uid, query))
                        .await??,
                )
            }
            (_, RESUME | CREDENTIALS | PRICES | FLEET | NODES) => {
                Err(Forbidden("only root may do this; run it with sudo".into()).into())
            }
            _ => {
                let name =
                    call.parameter("session").context("name your session, with --session NAME")?;
                session::route(flows, call, Some(own(name).await?.0)).await
            }
        }
    }
}

/// Takes from a member's request only what is theirs to choose.
fn under_ceiling(
    planner: &Planner,
    mut request: OpenSession,
    Caller { account, home, .. }: Caller,
) -> Result<OpenSession> {
    let forbid = |is_so: bool, why: &str| if is_so { Err(Forbidden(why.into())) } else { Ok(()) };
    forbid(
        request.cgroup.is_some() || request.container.is_some(),
        "only root may confine a cgroup or a container; use `run`, or sudo",
    )?;
    forbid(
        request.observing || request.mode == Mode::NetworkOnly,
        "--observe and --network-only would pass the group's ceiling, so they take root",
    )?;
    forbid(
        request.mode == Mode::Landlock && planner.kernel.mode == Mode::Full,
        "this node has full mode, which holds the group's ceiling in the kernel; leave out --landlock",
    )?;
    let file = planner.paths.ceiling();
    forbid(
        !file.exists(),
        &format!("the group has no ceiling yet; ask the administrator to write {}", file.display()),
    )?;
    // A member chooses the workspace, so a ceiling cannot go by it.
    let variables = Variables { home: Some(home.clone()), workspace: None };
    let ceiling =
        mandate_file::load_ceiling(&file, &variables, &account.name, &planner.config.borrow())?;

    check_secrets(&request, &ceiling)?;
    let bundles = request.trust.take().map(|trust| trust.bundles).unwrap_or_default();
    ensure!(
        bundles.len() <= 16 && request.protected.homes.len() <= 4,
        "a session has up to 16 bundles and 4 homes"
    );
    request.protected.homes.push(home);
    request.protected.any_user = false;
    Ok(OpenSession {
        principal: Some(account.name.clone()),
        trust: Some(CaFiles { directory: environment::temporary_trust_directory(), bundles }),
        member: Some(Member { account, ceiling: Arc::new(ceiling), since_boot_ns: sys::boot_ns() }),
        ..request
    })
}

/// A secret that is installed on the node goes only where the ceiling sends it.
fn check_secrets(request: &OpenSession, ceiling: &Ceiling) -> Result<()> {
    let foreign = request.all_secrets().into_iter().find(|secret| {
        !request.secret_values.contains_key(&secret.name)
            && !ceiling.allowed.mandate.secrets.contains(secret)
    });
    foreign.map_or(Ok(()), |secret| {
        Err(anyhow!(
            "the group's ceiling does not list the secret {secret}; set {} to a value of your own",
            secret.name
        ))
    })
}

fn join(planner: &Planner, opening: &Opening, caller: &Caller, pid: u32) -> Result<()> {
    let has = |key, value: u32| {
        process::status(pid, key).is_some_and(|values| values.iter().all(|own| *own == value))
    };
    let lies_above = || {
        planner
            .kernel
            .hierarchy
            .of_process(pid as i32)
            .is_ok_and(|own| opening.cgroup.path.parent() == Some(&own))
    };
    // Without that flag it could become a program of root's between this look and the move.
    ensure!(
        opening.runner == Some(caller.pid)
            && has("NoNewPrivs", 1)
            && has("PPid", caller.pid)
            && has("Uid", caller.account.uid)
            && lies_above(),
        "only the child of the `run` that opened a session can join it"
    );
    if opening.mode == Mode::Full {
        kernel::lend_streams(&planner.paths, pid, |_| true)?;
    }
    ensure!(sys::cgroup::exists(&opening.cgroup), "the session's cgroup is gone");
    Ok(fs::write(opening.cgroup.path.join("cgroup.procs"), pid.to_string())?)
}
