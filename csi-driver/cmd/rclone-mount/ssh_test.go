package main

import (
	"crypto/ed25519"
	"errors"
	"net"
	"testing"

	"golang.org/x/crypto/ssh"
	"golang.org/x/crypto/ssh/knownhosts"
)

func TestAPurgeLogsInToAServerThatPromptsForThePassword(t *testing.T) {
	server := &ssh.ServerConfig{KeyboardInteractiveCallback: func(_ ssh.ConnMetadata, ask ssh.KeyboardInteractiveChallenge) (*ssh.Permissions, error) {
		if answers, err := ask("", "", []string{"Password: "}, []bool{false}); err != nil || answers[0] != "made-up" {
			return nil, errors.New("wrong password")
		}
		return nil, nil
	}}
	key := must(ssh.NewSignerFromKey(ed25519.NewKeyFromSeed(make([]byte, ed25519.SeedSize))))
	server.AddHostKey(key)
	listener := must(net.Listen("tcp", "127.0.0.1:0"))
	defer listener.Close()
	go func() {
		if connection, err := listener.Accept(); err == nil {
			ssh.NewServerConn(connection, server)
		}
	}()

	address := listener.Addr().String()
	host, port, _ := net.SplitHostPort(address)
	giveVolume(t, map[string]string{"TYPE": "sftp", "HOST": host, "PORT": port, "USER": "team", "PASS": "", "KNOWN_HOSTS_FILE": "", "HOST_KEY_ALGORITHMS": ""},
		map[string]string{"password": "made-up\n", "knownHosts": knownhosts.Line([]string{address}, key.PublicKey())})
	client, err := sshServer{testRemote}.dial()
	if err != nil {
		t.Fatal(err)
	}
	client.Close()
}
