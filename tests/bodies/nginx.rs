//! Resumes against a real file server.

use std::{
    fs,
    path::Path,
    time::{Duration, SystemTime},
};

use http_body_util::BodyExt;
use tokio::{
    io::{self, AsyncReadExt},
    net::{TcpListener, UnixStream},
    process::Command,
};

use crate::support::*;

const CONFIG: &str = "
    daemon off; master_process off; pid nginx.pid; events {}
    http {
        access_log off;
        client_body_temp_path .; proxy_temp_path .; fastcgi_temp_path .;
        uwsgi_temp_path .; scgi_temp_path .;
        server { listen unix:SOCKET; root .; }
    }";

/// Relays to nginx, cuts each connection after 100,000 bytes, and gives the URL of `/file`.
async fn cutting_relay(socket: &Path) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}/file", listener.local_addr().unwrap());
    let socket = socket.to_owned();
    tokio::spawn(async move {
        while let Ok((client, _)) = listener.accept().await {
            let (mut from_client, mut to_client) = client.into_split();
            let (from_nginx, mut to_nginx) = UnixStream::connect(&socket).await?.into_split();
            tokio::spawn(async move { io::copy(&mut from_client, &mut to_nginx).await });
            tokio::spawn(
                async move { io::copy(&mut from_nginx.take(100_000), &mut to_client).await },
            );
        }
        io::Result::Ok(())
    });
    url
}

#[tokio::test]
#[ignore = "needs nginx"]
async fn a_file_resumes_until_it_changes() {
    let dir = tempfile::tempdir().unwrap();
    let (file, socket) = (dir.path().join("file"), dir.path().join("socket"));
    fs::write(&file, pattern(450_000)).unwrap();
    let config = CONFIG.replace("SOCKET", socket.to_str().unwrap());
    fs::write(dir.path().join("nginx.conf"), config).unwrap();
    let mut nginx = Command::new("nginx");
    nginx
        .args(["-e", "stderr", "-c", "nginx.conf", "-p"])
        .arg(dir.path());
    let mut nginx = nginx.kill_on_drop(true).spawn().expect("nginx");
    while UnixStream::connect(&socket).await.is_err() {
        assert!(nginx.try_wait().unwrap().is_none(), "nginx has stopped");
        tokio::time::sleep(SECOND / 50).await;
    }

    let url = cutting_relay(&socket).await;
    let response = Wire::Http1.client().oneshot(get(&url)).await.unwrap();
    assert!(response.collect().await.unwrap().to_bytes() == pattern(450_000));

    // A new file takes the name, so that the response under way keeps reading the old one.
    let response = Wire::Http1.client().oneshot(get(&url)).await.unwrap();
    fs::remove_file(&file).unwrap();
    fs::write(&file, vec![0; 450_000]).unwrap();
    let later = SystemTime::now() + Duration::from_secs(60);
    fs::File::open(&file).unwrap().set_modified(later).unwrap();
    let (bytes, error) = drain(response.into_body()).await;
    assert!(error.is_some() && pattern(450_000).starts_with(&bytes));
}
