package node

import (
	"os"
	"strings"
	"testing"
)

func TestASetUpThatCannotWorkIsRefusedBeforeAnyChange(t *testing.T) {
	settings := func(old, next string) func(*rig) {
		return func(r *rig) { r.give(fromSettings, strings.Replace(fleetSettings, old, next, 1)) }
	}
	file := func(name, text string) func(*rig) { return func(r *rig) { r.write(name, text) } }
	for message, prepare := range map[string]func(*rig){
		"did you mean":               settings("gateway ", "gatway "),
		"does not have Consul load":  settings("consul.d/", "consul/"),
		"is for the node":            func(r *rig) { r.give(fromNodeName, "client-2") },
		"set node_name":              settings("\n", "node_name = \"client-2\"\n"),
		"it has no regkeep.hcl":      func(r *rig) { r.must(os.Remove(r.from + "/regkeep.hcl")) },
		"has no user":                file("/etc/passwd", ""),
		"neither HCL nor JSON":       file("/etc/nomad.d/cut.hcl", `consul { token = "SECRET`),
		"enable_token_persistence":   file("/etc/consul.d/a.hcl", "acl { enable_token_persistence = true }"),
		"would write over it":        file(tokensFile, `{"acl":{"tokens":{"agent":"SECRET"}}}`),
		"there is no consul.service": file("/etc/systemd/system/consul.service", ""),
		"systemctl unmask": func(r *rig) {
			r.write(localUnits+"/other.service", "")
			r.must(os.Symlink("/dev/null", r.path(localUnits+"/"+serviceUnit)))
		},
		"whose new token only reads": func(r *rig) {
			r.write("/etc/consul.d/web.hcl", "acl_token = \"SECRET\"\nservice { name = \"web\" }")
			r.give(fromSettings, fleetSettings+
				"token \"dns\" {\nvault_creds = \"consul/creds/dns\"\nagent_slots = [\"default\"]\n}")
		},
		"name a new directory": func(r *rig) {
			r.write("/etc/passwd", "consul:x:4244:4244::/:/bin/false\n")
			r.give(fromSettings, strings.Replace(fleetSettings+teamBlock, "/srv/tokens/", "/etc/", 1))
		},
	} {
		t.Run(message, func(t *testing.T) {
			r := newRig(t)
			prepare(r)
			r.wantRefused(everything, message)
		})
	}
}

func TestSettingsThatWouldTakeATokenAwayAreRefused(t *testing.T) {
	r := newRig(t)
	r.run(everything)
	for message, change := range map[string]*strings.Replacer{
		"regkeep keeps Consul's tokens": strings.NewReplacer("tokens.json", "other.json"),
		"slot agent with no token":      strings.NewReplacer(`["agent"]`, `["dns"]`),
		"no gateway key for Nomad":      strings.NewReplacer("gateway ", "# ", "gateway_key_file", "#"),
	} {
		r.give(fromSettings, change.Replace(fleetSettings))
		r.wantRefused(everything, message)
	}
}

func TestNoOtherUsersLinkOrWordIsTaken(t *testing.T) {
	const rootsFile = "/etc/shadow"
	link := func(name string) func(*rig) {
		return func(r *rig) { r.must(os.Symlink(rootsFile, r.path(name))) }
	}
	open := func(name string) func(*rig) { return func(r *rig) { r.must(os.Chmod(r.path(name), 0o777)) } }
	for name, c := range map[string]struct {
		prepare func(*rig)
		message string
	}{
		"a link among Consul's files": {link("/etc/consul.d/a.hcl"), "is not followed"},
		"a link for Nomad's fragment": {link(nomadsPart), "is not followed"},
		"a hard link": {
			func(r *rig) { r.must(os.Link(r.path(rootsFile), r.path("/etc/consul.d/a.hcl"))) }, "hard link"},
		"a link for a sink's directory": {func(r *rig) {
			r.give(fromSettings, strings.Replace(fleetSettings+teamBlock, "/srv/tokens/", "/etc/consul.d/sinks/new/",
				1))
			r.must(os.Symlink("/etc", r.path("/etc/consul.d/sinks")))
		}, "is not followed"},
		"-from":         {func(r *rig) { r.must(os.Chmod(r.from, 0o777)) }, "another user can write"},
		"Consul's unit": {open("/usr/lib/systemd/system"), "another user can write"},
		"the settings": {func(r *rig) {
			r.write(settingsFile, fleetSettings)
			open("/etc/regkeep")(r)
		}, "another user can write"},
		"the record": {func(r *rig) {
			r.write(recordFile, `{"files": {}}`)
			open(recordDir)(r)
		}, "is not believed"},
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t)
			r.write(rootsFile, `acl { tokens { agent = "SECRET" } }`)
			open("/etc/consul.d")(r)
			open("/etc/nomad.d")(r)
			c.prepare(r)
			r.wantRefused(everything, c.message)
		})
	}
}

func TestALinkOfRootsStaysInTheImage(t *testing.T) {
	r := newRig(t)
	r.isImage = true
	outside := t.TempDir()
	r.write(outside+"/nomad.hcl", "")
	r.must(os.RemoveAll(r.path("/etc/nomad.d")))
	r.must(os.Symlink("../../../.."+outside, r.path("/etc/nomad.d")))
	r.run("from apply")
	if entries, _ := os.ReadDir(outside); len(entries) > 0 || r.read(outside+"/"+fragmentName) == "" {
		t.Errorf("outside the image there is %v", entries)
	}
}

func TestEveryStaticTokenIsNamedAndOnlyThoseThatAreReplacedGo(t *testing.T) {
	r := newRig(t)
	r.give(fromSettings, fleetSettings+`token "web" {
		vault_creds = "consul/creds/web"
		agent_slots = ["config_file_service_registration"]
		services    = ["web", "mesh"]
	}`)
	r.write("/etc/consul.d/zz.json", `{"acl": {"tokens": {"agent": "", "default": "SECRET-dns"}}}`)
	r.write("/etc/consul.d/services.hcl", `
		service { name = "web", token = "SECRET-web" }
		service { name = "db", token = "SECRET-db" }
		service { name = "mesh", token = "SECRET-mesh", connect { sidecar_service { port = 1 } } }`)
	r.write("/etc/nomad.d/nomad.env", "A=b\nCONSUL_HTTP_TOKEN='SECRET-variable'\n")
	r.write("/etc/nomad.d/zzz.hcl",
		"consul { token = \"SECRET-late\" }\nconsul { name = \"other\", token = \"SECRET-other\" }")
	before := r.snapshot()
	r.wantShown(r.run("from"), "zz.json (acl.tokens.agent) it overrides", "zzz.hcl (consul.token) it overrides",
		"nomad.env (CONSUL_HTTP_TOKEN) regkeep replaces it", "(service.token of web) regkeep replaces it",
		"(service.token of db) is a static token", "(service.token of mesh) is a static",
		"(acl.tokens.default) is a static")

	r.run(everything)
	running := r.running[consulUnit] + r.running[nomadUnit]
	for _, name := range []string{"dns", "db", "mesh", "other"} {
		if !strings.Contains(running, "SECRET-"+name) {
			t.Errorf("the token of %s is gone", name)
		}
	}
	if strings.Count(running, "SECRET") != 4 || strings.Contains(running, `"agent": ""`) ||
		r.read("/etc/nomad.d/nomad.env") != "A=b\n" {
		t.Errorf("they run on:\n%s", running)
	}
	r.write("/etc/consul.d/zzz.hcl", `acl { tokens { agent = "SECRET-again" } }`)
	r.run("remove apply restart")
	r.must(os.Remove(r.path("/etc/consul.d/zzz.hcl")))
	r.wantFiles(before)
}

func TestNomadStaysOnItsTokenWhereTheGatewayWouldHarmIt(t *testing.T) {
	for why, files := range map[string]map[string]string{
		"(consul.address) would override":  {"/etc/nomad.d/zzz.hcl": `consul { address = "127.0.0.1:8500" }`},
		"(CONSUL_HTTP_SSL) would override": {"/etc/nomad.d/nomad.env": "CONSUL_HTTP_SSL=true"},
		"can make Consul tokens":           {"/etc/nomad.d/server.hcl": "server { enabled = true }"},
		"gRPC port by TLS": {
			"/etc/nomad.d/tls.hcl": "consul { ssl = true }", "/etc/consul.d/mesh.hcl": "ports { grpc_tls = 8503 }"},
		"a -consul flag": {localUnits + "/nomad.service.d/a.conf": "[Service]\nExecStart=\n" +
			"ExecStart=/usr/bin/nomad agent -config /etc/nomad.d -consul-address 127.0.0.1:8500\n"},
	} {
		t.Run(why, func(t *testing.T) {
			r := newRig(t)
			r.writesACLs = []string{nomadStatic}
			for name, text := range files {
				r.write(name, text)
			}
			plan := r.run(everything)
			r.wantShown(plan, why, "which Nomad needs")
			if plan.Settled() || r.read(nomadsPart) != "" || !strings.Contains(r.read(nomadFile), nomadStatic) {
				t.Errorf("Nomad was changed: %v", plan)
			}
		})
	}
}

func TestTheWayBackLeavesNobodyWithoutAToken(t *testing.T) {
	const back = "remove apply restart force"
	r := newRig(t)
	r.run(everything)

	up := r.units[consulUnit]
	delete(r.units, consulUnit)
	r.wantRefused(back, "it is unknown whether")
	r.units[consulUnit] = up

	r.deleted = []string{agentStatic, nomadStatic}
	r.wantRefused(back, "as acl.tokens.agent")
	r.write("/etc/consul.d/new.hcl", `acl { tokens { agent = "lease-agent" } }`)
	r.wantRefused(back, "as acl.tokens.agent")
	r.write("/etc/consul.d/new.hcl", `acl { tokens { agent = "SECRET-new-agent" } }`)
	r.wantRefused(back, "as consul.token")
	r.write("/etc/nomad.d/new.hcl", `consul { token = "SECRET-new-nomad" }`)

	r.write(nomadsPart, r.read(nomadsPart)+"# edited\n")
	r.wantRefused("remove apply restart", "would go on using regkeep")

	r.jobIsStuck = true
	if _, err := r.try(t.Context(), back); err == nil || !strings.Contains(err.Error(), "job is still on a lease") {
		t.Errorf("got %v", err)
	}
	if !r.units[serviceUnit].isUp() || r.read(nomadsPart) == "" {
		t.Error("regkeep let go with an entry on its lease")
	}
	r.jobIsStuck = false
	r.run(back)
	running := r.running[consulUnit] + r.running[nomadUnit]
	if r.jobsToken != "SECRET-new-nomad" || strings.Contains(running, "SECRET-of") ||
		strings.Contains(running, "lease-") {
		t.Errorf("the job is on %s, and they run on:\n%s", r.jobsToken, running)
	}
}

func TestTheWayBackLeavesNoTeamWithoutAToken(t *testing.T) {
	r := newRig(t)
	r.give(fromSettings, fleetSettings+teamBlock)
	r.run(everything)
	r.wantRefused("remove apply restart", "the payments token is in use")

	r.give(fromSettings, fleetSettings+strings.Replace(teamBlock, `vault_creds      = "consul/creds/`,
		`token_file = "/etc/regkeep/`, 1))
	r.give("payments.token", "SECRET-payments")
	r.run(everything)
	if plan := r.run("remove apply restart"); !plan.Settled() {
		t.Errorf("the way back: %v", plan)
	}
}

func TestASetUpThatNeverGotTokensLeadsBackWithoutAny(t *testing.T) {
	r := newRig(t)
	r.write(consulFile, "")
	r.write(nomadFile, "")
	r.vaultIsSealed = true
	before := r.snapshot()
	if _, err := r.try(t.Context(), everything); err == nil {
		t.Fatal("the set-up succeeded")
	}
	r.run("remove apply restart")
	r.wantFiles(before)
}

func TestATokenIsNotOfferedForDeletionUnderAServiceThatNothingAdopts(t *testing.T) {
	r := newRig(t)
	r.jobIsStuck = true
	plan := r.run(everything)
	r.wantShown(plan, "Do not delete the token from "+nomadFile)
	if notes := strings.Join(plan.Notes, " "); strings.Count(notes, "token delete") != 1 {
		t.Errorf("want only the agent's token offered: %s", notes)
	}
}

func TestConsulsDirectoryIsGivenToItsUserOnlyByForceAndComesBack(t *testing.T) {
	r := newRig(t)
	uid, _ := consulsIDs()
	if uid == os.Geteuid() {
		t.Skip("only root has a directory that Consul's user cannot write")
	}
	r.must(os.Chown(r.path("/etc/consul.d"), 0, 0))
	before := r.snapshot()
	r.wantRefused("from apply", "-force gives it to that user")
	r.run(everything)
	r.wantAccess("/etc/consul.d", access{uid, 0, 0o755})
	r.run("remove apply restart")
	r.wantFiles(before)
}

func TestANomadThatWasPutBehindTheGatewayByHandIsNotLeftThere(t *testing.T) {
	r := newRig(t)
	const key = "SECRET-key-from-before"
	r.write(keyFile, key)
	r.write(nomadFile, "consul {\n  address = \"unix:///run/regkeep-gateway.sock\"\n  token = \""+key+"\"\n}\n")
	r.run(everything)
	r.wantRefused("remove apply restart", "points Nomad at the gateway")
}

func TestTheTokensFileOfASetUpByHandIsTakenOver(t *testing.T) {
	r := newRig(t)
	r.isImage = true
	r.write(tokensFile, `{"acl":{"tokens":{"agent":"lease-agent"}}}`)
	r.write(settingsFile, strings.Replace(fleetSettings, "tokens.json", "other.json", 1))
	r.wantRefused(everything, "would write over it")

	r.write(settingsFile, fleetSettings)
	r.run("from")
	// Settings that were only just written do not make the file regkeep's.
	r.wantRefused("apply force", "would write over it")
	r.write(sinksDropIn, "[Service]\n")
	r.run("apply force")
	r.wantChanges(r.run("apply force"))
}

func TestAnImageSaysWhatConsulWasNotAsked(t *testing.T) {
	r := newRig(t)
	r.isImage = true
	r.wantShown(r.run(everything), "accessors of the tokens that were taken out could not be looked up")
	r.wantShown(r.run("remove apply"), "were not checked")
}

func TestTheWayBackNamesAnEditThatKeepsAFileFromComingBack(t *testing.T) {
	for _, name := range []string{consulFile, nomadFile} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t)
			r.run(everything)
			r.write(name, r.read(name)+"# edited\n")
			r.wantRefused("remove apply restart", name+" has been edited")
			r.wantRefused("remove apply restart", recordFile)
		})
	}
}

func TestAMissingUserIsNamedWithTheImagesFile(t *testing.T) {
	r := newRig(t)
	r.isImage = true
	r.write("/etc/passwd", "")
	r.wantRefused(everything, r.path("/etc/passwd")+" has no user")
}

func TestTheParentOfTheNodesFoldersIsRefusedPlainly(t *testing.T) {
	r := newRig(t)
	r.must(os.Remove(r.from + "/regkeep.hcl"))
	r.wantRefused(everything, "-from "+r.from+": it has no regkeep.hcl; give one node's folder, such as "+r.from+"/NODE")
}
