//! Toolchains in the home directory. Each fetches a dependency from a mock, builds and tests.

use std::fs;
use std::process::Stdio;
use std::{net::TcpStream, path::Path};

use pass_tests::{Test, wait_until};

use super::desk::{Desk, Mode, free_address, tool};

in_both_modes!(cargo_under_rustup, npm_under_nvm, uv_and_pip, go_modules);

pub fn tests() -> Vec<Test> {
    in_both_modes().map(|test| test.needing("toolchains")).collect()
}

/// Serves `~/served` until the test ends, and returns the address.
fn serve(desk: &Desk) -> String {
    let address = free_address();
    let mut server = desk
        .unconfined(&format!("mkdir -p ~/served; exec busybox httpd -f -p {address} -h ~/served"));
    drop(server.stderr(Stdio::null()).spawn());
    wait_until("the mock registry listens", || TcpStream::connect(address).is_ok());
    address.to_string()
}

#[track_caller]
fn assert_cached(desk: &Desk, path: &str) {
    let path = format!("{}/.cache/pass-agent-profiles/{path}", desk.home);
    assert!(Path::new(&path).exists(), "{path} is missing");
}

fn cargo_under_rustup(mode: Mode) {
    let mut desk = Desk::new(mode);
    let (registry, rust, rustup) = (serve(&desk), tool("rust"), tool("rustup"));
    desk.install(".cargo/bin", &["cargo", "rustc", "rustdoc"].map(|name| (name, "rustup")));
    desk.sh(&format!(
        r#"cp {rustup} ~/.cargo/bin/rustup
        mkdir -p ~/.rustup/toolchains ~/dice-1.0.0/src ~/served/di/ce src
        ln -s {rust} ~/.rustup/toolchains/own
        rustup default own
        printf '[package]\nname = "app"\nedition = "2021"\n[dependencies]\ndice = "1"\n' > Cargo.toml
        echo '#[test] fn rolls() {{ std::fs::write("rolled", dice::ROLL).unwrap() }}' > src/lib.rs
        cd
        printf '[package]\nname = "dice"\nversion = "1.0.0"\n' > dice-1.0.0/Cargo.toml
        echo 'pub const ROLL: &str = "4";' > dice-1.0.0/src/lib.rs
        tar -czf served/dice.crate dice-1.0.0
        sum=$(sha256sum served/dice.crate | cut -c-64)
        echo '{{"name":"dice","vers":"1.0.0","deps":[],"features":{{}},"cksum":"'$sum'"}}' > served/di/ce/dice
        echo '{{"dl":"http://{registry}/{{crate}}.crate"}}' > served/config.json
        printf 'source.crates-io.replace-with = "mock"\nsource.mock.registry = "sparse+http://{registry}/"\n' > .cargo/config.toml"#
    ));
    desk.run(&format!("--profile rust --write . --net {registry}"), "cargo test --lib").ok();
    assert_eq!(desk.read("project/rolled"), "4");
    assert_cached(&desk, "rust/registry/src");
    desk.assert_fixed("rust", &[".cargo/bin/cargo", ".cargo/bin/rustup", ".rustup/settings.toml"]);
}

fn npm_under_nvm(mode: Mode) {
    const BIN: &str = ".nvm/versions/node/v26/bin";
    let mut desk = Desk::new(mode);
    let (registry, bin) = (serve(&desk), tool("conda/bin"));
    desk.install(BIN, &[("node", &format!("{bin}/node")), ("npm", &format!("{bin}/npm"))]);
    desk.sh(&format!(
        r#"mkdir ~/package
        echo '{{"scripts":{{"test":"node -p \"require(`dice`)\" > rolled"}}}}' | tr '`' "'" > package.json
        cd
        echo '{{"name":"dice","version":"1.0.0"}}' > package/package.json
        echo 'module.exports = 4' > package/index.js
        tar -czf served/dice.tgz package
        echo '//{registry}/:_authToken=dummy' > .npmrc"#
    ));
    let script = format!("npm install --no-audit http://{registry}/dice.tgz; npm test");
    desk.run(&format!("--profile node --write . --net {registry}"), &script).ok();
    assert_eq!(desk.read("project/rolled"), "4\n");
    assert_cached(&desk, "node/npm/_cacache");
    desk.assert_fixed("node", &[&format!("{BIN}/node"), &format!("{BIN}/npm")]);
}

fn uv_and_pip(mode: Mode) {
    const WHEEL: &str = "dice-1.0-py3-none-any.whl";
    let mut desk = Desk::new(mode);
    let registry = serve(&desk);
    desk.install(".local/bin", &[("uv", &tool("conda/bin/uv"))]);
    desk.sh(&format!(
        r#"printf '[project]\nname = "app"\nversion = "1"\nrequires-python = ">=3.9"\n' > pyproject.toml
        cd; mkdir dice-1.0.dist-info served/dice
        echo 'ROLL = 4' > dice.py
        printf 'Metadata-Version: 2.1\nName: dice\nVersion: 1.0\n' > dice-1.0.dist-info/METADATA
        printf 'Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n' > dice-1.0.dist-info/WHEEL
        touch dice-1.0.dist-info/RECORD
        zip -qr served/dice/{WHEEL} dice.py dice-1.0.dist-info
        echo '<a href="{WHEEL}">{WHEEL}</a>' > served/dice/index.html"#
    ));
    let script = format!(
        "uv add --default-index http://{registry} dice
        uv run --no-sync python -c 'import dice; print(dice.ROLL)' > rolled
        python3 -m pip install --index-url http://{registry} --target by-pip dice"
    );
    desk.run(&format!("--profile python --write . --net {registry}"), &script).ok();
    assert_eq!(desk.read("project/rolled"), "4\n");
    assert_eq!(desk.read("project/by-pip/dice.py"), "ROLL = 4\n");
    assert_cached(&desk, "python/uv");
    desk.assert_fixed("python", &[".local/bin/uv"]);
}

fn go_modules(mode: Mode) {
    let mut desk = Desk::new(mode);
    let registry = serve(&desk);
    desk.install("go/bin", &[("go", &tool("conda/bin/go"))]);
    desk.set("GOPROXY", &format!("http://{registry}"));
    desk.set("GONOSUMDB", "mock.test");
    desk.sh(r#"printf 'module app\ngo 1.21\n' > go.mod
        printf 'package app\nimport "mock.test/dice"\nconst Roll = dice.Roll\n' > app.go
        cd; module=mock.test/dice@v1.0.0 served=served/mock.test/dice/@v; mkdir -p $module $served
        echo 'module mock.test/dice' | tee $module/go.mod > $served/v1.0.0.mod
        printf 'package dice\nconst Roll = 4\n' > $module/dice.go
        zip -qrD $served/v1.0.0.zip $module
        echo '{"Version":"v1.0.0"}' > $served/v1.0.0.info
        echo v1.0.0 > $served/list"#);
    // A package with no imports, since compiling the standard library takes minutes in a guest.
    let script = "go get mock.test/dice@v1.0.0; go build -o app.a .";
    desk.run(&format!("--profile go --write . --net {registry}"), script).ok();
    assert!(fs::read(format!("{}/app.a", desk.directory)).unwrap().starts_with(b"!<arch>"));
    assert_cached(&desk, "go/modules/mock.test/dice@v1.0.0/dice.go");
    desk.assert_fixed("go", &["go/bin/go"]);
}
