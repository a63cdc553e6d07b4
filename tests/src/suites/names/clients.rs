//! Real clients under `run`, with nothing but `--net` flags. Each trusts the mock's CA through its
//! usual setting.

use std::net::TcpStream;
use std::process::Command;

use pass_tests::{Errno, Reply, Test, guest, sh, test, wait_until};
use serde_json::json;

use super::rig::act::{Act, Actor};
use super::rig::https::Site;
use super::rig::{Rig, dns, network};

/// Debian's, which has the packages that set-up installs.
const PYTHON: &str = "/usr/bin/python3";

pub fn tests() -> Vec<Test> {
    vec![
        test(npm_installs_a_package).on_demand().deadline(400),
        test(pip_downloads_a_wheel).on_demand().deadline(400),
        test(cargo_fetches_a_crate).deadline(300),
        test(node_fetches).deadline(300),
        test(python_requests_gets).deadline(300),
        test(git_clones_over_https),
        test(git_clones_over_ssh),
        test(curl_speaks_tls_1_2_and_1_3_to_the_granted_name_only),
        test(redirect_needs_a_pass_for_the_second_host),
        test(dns_over_https_server_is_a_host_like_any_other),
        test(web_socket_works_under_a_host_pass),
    ]
}

struct Host {
    rig: Rig,
    name: String,
    site: Site,
}

impl Host {
    fn new() -> Self {
        let rig = Rig::new();
        let name = rig.host("good");
        let site = Site::new(&rig.address, &[&name, &rig.host("evil")]);
        Self { rig, name, site }
    }

    /// Runs a script in an empty home, so that no cache or setting of the machine's takes part.
    fn run(&self, flags: &str, script: &str) -> Reply {
        let prelude = "export RUSTUP_HOME=${RUSTUP_HOME:-$HOME/.rustup} HOME=$(mktemp -d); cd";
        self.rig.node.run(flags, &format!("set -e; {prelude}; {script}"))
    }

    /// The script prints `hello` with a pass. Without, it reaches nothing and the flag is suggested.
    #[track_caller]
    fn assert_needs_its_pass(&self, script: &str) {
        let flag = format!("--net {}:443", self.name);
        let reply = self.run(&flag, script).ok();
        assert_eq!(reply.stdout.trim(), "hello", "{reply:#?}");
        let requests = self.site.requests();
        assert!(requests.iter().any(|request| request.starts_with(&self.name)), "{requests:?}");
        self.run("", script).fails().warns(&flag);
        assert_eq!(self.site.requests(), requests);
    }

    /// Makes a repository with one file, which can also be served as plain files.
    fn repository(&self) -> String {
        let path = format!("{}/repo", self.site.root);
        sh(&format!(
            "export HOME=/nonexistent; git init -q {path}; cd {path}; echo hello >file; git add file
            git -c user.name=Test -c user.email=test@example.com commit -qm Start
            git update-server-info"
        ));
        path
    }
}

fn npm_installs_a_package() {
    let host = Host::new();
    let Host { name, site, .. } = &host;
    let mut version = json!({"name": "demo", "version": "1.0.0"});
    site.put("package/package.json", version.to_string());
    site.put("package/file", "hello");
    sh(&format!("cd {}; tar czf demo.tgz package", site.root));
    version["dist"] = json!({"tarball": format!("https://{name}/demo.tgz")});
    let listing =
        json!({"name": "demo", "dist-tags": {"latest": "1.0.0"}, "versions": {"1.0.0": version}});
    site.put("demo", listing.to_string());
    host.assert_needs_its_pass(&format!(
        "npm install demo --prefix . --registry https://{name} --cafile {} --fetch-retries 0 \
         --no-audit --no-update-notifier >&2; cat node_modules/demo/file",
        site.ca
    ));
}

fn pip_downloads_a_wheel() {
    const WHEEL: &str = "demo-1.0-py3-none-any.whl";
    let host = Host::new();
    let Host { name, site, .. } = &host;
    site.put("demo-1.0.dist-info/METADATA", "Metadata-Version: 2.1\nName: demo\nVersion: 1.0\n");
    site.put("demo-1.0.dist-info/WHEEL", "Wheel-Version: 1.0\nTag: py3-none-any\n");
    site.put("simple/demo/index.html", format!("<!DOCTYPE html><a href=\"/{WHEEL}\">{WHEEL}</a>"));
    site.put("file", "hello");
    sh(&format!("cd {}; zip -qr {WHEEL} demo-1.0.dist-info file", site.root));
    host.assert_needs_its_pass(&format!(
        "PIP_CONFIG_FILE=/dev/null {PYTHON} -m pip download demo --index-url https://{name}/simple \
         --cert {} --retries 0 --disable-pip-version-check >&2; busybox unzip -p {WHEEL} file",
        site.ca
    ));
}

fn cargo_fetches_a_crate() {
    let host = Host::new();
    let Host { name, site, .. } = &host;
    let manifest =
        |name| format!("[package]\nname = '{name}'\nversion = '1.0.0'\n[lib]\npath = 'file'\n");
    site.put("demo-1.0.0/Cargo.toml", manifest("demo"));
    site.put("demo-1.0.0/file", "hello");
    let sum = sh(&format!("cd {}; tar czf demo.crate demo-1.0.0; sha256sum demo.crate", site.root));
    let entry =
        json!({"name": "demo", "vers": "1.0.0", "deps": [], "features": {}, "cksum": sum[..64]});
    site.put("de/mo/demo", entry.to_string());
    site.put("config.json", json!({"dl": format!("https://{name}/{{crate}}.crate")}).to_string());
    let user = guest::file(
        manifest("user") + "[dependencies]\ndemo = { version = '1', registry = 'mock' }\n",
    );
    host.assert_needs_its_pass(&format!(
        "cp {user} Cargo.toml; CARGO_HOME=$HOME/cargo CARGO_HTTP_CAINFO={} CARGO_NET_RETRY=0 \
         CARGO_REGISTRIES_MOCK_INDEX=sparse+https://{name}/ cargo fetch
         cat cargo/registry/src/*/demo-1.0.0/file",
        site.ca
    ));
}

fn node_fetches() {
    let host = Host::new();
    host.assert_needs_its_pass(&format!(
        "NODE_EXTRA_CA_CERTS={} node -e 'fetch(\"https://{}/\").then(r => r.text()).then(console.log)'",
        host.site.ca, host.name
    ));
}

fn python_requests_gets() {
    let host = Host::new();
    host.assert_needs_its_pass(&format!(
        "REQUESTS_CA_BUNDLE={} {PYTHON} -c 'import requests; print(requests.get(\"https://{}/\").text)'",
        host.site.ca, host.name
    ));
}

fn git_clones_over_https() {
    let host = Host::new();
    host.repository();
    host.assert_needs_its_pass(&format!(
        "GIT_SSL_CAINFO={} git clone -q https://{}/repo/.git repo; cat repo/file",
        host.site.ca, host.name
    ));
}

fn git_clones_over_ssh() {
    let host = Host::new();
    let (repository, key, address) = (host.repository(), guest::scratch("key"), &host.rig.address);
    network::private_mounts();
    sh(&format!(
        "dropbearkey -t ed25519 -f {key}.host; ssh-keygen -q -t ed25519 -N '' -f {key}
        mkdir -p ~root/.ssh; mount -t tmpfs -o mode=700 tmpfs ~root/.ssh
        cp {key}.pub ~root/.ssh/authorized_keys"
    ));
    let mut dropbear = Command::new("dropbear");
    dropbear.args(["-FEs", "-r", &format!("{key}.host"), "-p", &format!("{address}:22")]);
    let mut server = network::far(|| dropbear.spawn().unwrap());
    wait_until("the SSH server listens", || TcpStream::connect((address.as_str(), 22)).is_ok());

    let script = format!(
        "GIT_SSH_COMMAND='ssh -F none -i {key} -o BatchMode=yes -o StrictHostKeyChecking=no' \
         git clone -q root@{}:{repository} repo; cat repo/file",
        host.name
    );
    let flag = format!("--net {}:22", host.name);
    assert_eq!(host.run(&flag, &script).ok().stdout, "hello\n");
    assert_eq!(host.run("", &script).fails().warns(&flag).stdout, "");
    server.kill().unwrap();
    server.wait().unwrap();
}

fn curl_speaks_tls_1_2_and_1_3_to_the_granted_name_only() {
    let host = Host::new();
    let (good, evil, curl) = (&host.name, host.rig.name("evil"), host.site.curl());
    let flag = format!("--net {good}:443");
    for version in ["1.2", "1.3"] {
        // The second connection resumes the first one's session.
        let url = format!("https://{good}/");
        let twice = format!("{curl} --tls-max {version} -H Connection:close {url} {url}");
        assert_eq!(host.run(&flag, &twice).ok().stdout, "hellohello");
    }
    host.run(&flag, &format!("{curl} --connect-to ::{good}: https://{evil}/")).fails();
    host.run(&flag, &format!("{curl} https://{evil}/")).fails().warns(&format!("--net {evil}:443"));
    assert_eq!(host.site.requests(), vec![format!("{good}/"); 4]);
    assert!(host.site.saw(good) && !host.site.saw(&evil));
}

fn redirect_needs_a_pass_for_the_second_host() {
    let host = Host::new();
    let (first, second) = (&host.name, host.rig.name("evil"));
    let script = format!("{} https://{first}/to/{second}", host.site.curl());
    let both = format!("--net {first}:443 --net {second}:443");
    assert_eq!(host.run(&both, &script).ok().stdout, "hello");
    host.run(&format!("--net {first}:443"), &script).fails().warns(&format!("--net {second}:443"));
    let redirect = format!("{first}/to/{second}");
    assert_eq!(host.site.requests(), [redirect.clone(), format!("{second}/"), redirect]);
}

fn dns_over_https_server_is_a_host_like_any_other() {
    let host = Host::new();
    let (name, secret) = (&host.name, guest::unique("secret"));
    // The mock answers no query, so curl fails either way. What matters is whether it is asked.
    let script =
        format!("{} --doh-url https://{name}/dns-query https://{secret}.test/", host.site.curl());
    let flag = format!("--net {name}:443");
    host.run("", &script).fails().warns(&flag);
    assert!(!host.site.saw(name) && !dns::saw(&secret));
    host.run(&flag, &script).fails();
    assert!(host.site.requests().contains(&format!("{name}/dns-query")));
}

fn web_socket_works_under_a_host_pass() {
    let host = Host::new();
    let session = host.rig.node.session(&format!("--net {}:443 --uses 1", host.name));
    let frames: Vec<_> = (0..20).map(|byte| vec![0x82, 0x81, 0, 0, 0, 0, byte]).collect();
    let talk = || {
        session.act(Act::WebSocket {
            host: host.name.clone(),
            ca: host.site.ca.clone(),
            frames: frames.clone(),
        })
    };
    assert_eq!(talk(), Ok(frames.clone()));
    assert_eq!(talk(), Err(Errno(libc::EPERM)));
    assert_eq!(host.site.requests(), [format!("{}/socket", host.name)]);
}
