package node

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"path"
	"slices"
	"strings"

	"regkeep/agent/setup"
)

const (
	serviceUnit = "regkeep.service"
	socketUnit  = "regkeep.socket"
	watchUnit   = "regkeep-consul-start.service"

	sinksDropIn  = localUnits + "/" + serviceUnit + ".d/tokens.conf"
	consulDropIn = localUnits + "/" + consulUnit + ".d/regkeep.conf"
	tmpfiles     = "/etc/tmpfiles.d/regkeep.conf"
)

// wayThere lists the stages that plan a set-up. Nothing of Consul's or Nomad's changes before planStart has
// seen living tokens.
func (p *planner) wayThere() []operation {
	return []operation{
		p.findPrograms, p.findSetUpByHand, p.planSettings, p.loadSettings, p.checkConsul,
		p.planGroups, p.planCredentials, p.planKeys, p.planDirectories, p.planUnits, p.planStale, p.planStart,
		p.planConsul, p.gated(p.planNomad), p.gated(p.planStaticTokens), p.gated(p.planRestarts),
	}
}

// planDirectories makes the directories that regkeep writes or reads, but for those that systemd makes.
func (p *planner) planDirectories(context.Context) error {
	s := p.settings
	written, errs := []string{s.AgentTokensFile}, []error{}
	if !strings.HasPrefix(s.StateDir, "/var/lib/") {
		errs = append(errs, p.planWritable(s.StateDir, p.user.owning(0o700)))
	}
	for _, t := range s.Tokens() {
		written = append(written, t.TokenSink)
		if t.ServicesDir != "" {
			errs = append(errs, p.makeDir(t.ServicesDir, rootsOwn(0o755)))
		}
	}
	var dirs []string
	for _, name := range without(written, "") {
		if dir := path.Dir(name); dir != "/run/regkeep" && dir != path.Clean(s.StateDir) {
			dirs = with(dirs, dir)
		}
	}
	var atBoot []byte
	for _, dir := range dirs {
		isVolatile := strings.HasPrefix(dir, "/run/") || strings.HasPrefix(dir, "/var/run/")
		if isVolatile {
			atBoot = fmt.Appendf(atBoot, "d %q 0755 %d %d -\n", strings.ReplaceAll(dir, "%", "%%"), p.user.uid,
				p.user.gid)
		}
		if !isVolatile || !p.isImage() {
			errs = append(errs, p.planWritable(dir, p.user.owning(0o755)))
		}
	}
	if len(atBoot) > 0 {
		_, err := p.put(want{path: tmpfiles, kind: kindTmpfiles, file: file{Text: atBoot, access: rootsOwn(0o644)}})
		errs = append(errs, err)
	}
	return cmp.Or(errs...)
}

// planWritable gives away no directory but one of Consul's configuration: any other may be the system's.
func (p *planner) planWritable(name string, a access) error {
	if !path.IsAbs(name) {
		return fmt.Errorf("%s is not an absolute path; give one in %s", name, p.Config)
	}
	have, err := p.tree.readDir(name)
	switch {
	case err != nil:
		return err
	case have == nil || slices.Contains(p.record.Dirs, name):
		return p.makeDir(name, a)
	case p.user.canWrite(have.access):
		return nil
	case !slices.Contains(p.consul.sources, name) || path.Dir(name) == "/":
		return fmt.Errorf("regkeep writes in %s, which the user %s cannot; "+
			"name a new directory in %s, or let that user write it", name, p.user.name, p.Config)
	case !p.Force:
		return fmt.Errorf("regkeep writes Consul's tokens in %s, which the user %s cannot; "+
			"-force gives it to that user", name, p.user.name)
	}
	p.add(setup.Update, kindDirectory, name, "the user "+p.user.name+" gets it, to write Consul's tokens there",
		p.remember(func(r *record) { r.GivenDirs[name] = have.access }),
		p.setDir(name, access{p.user.uid, have.GID, have.Mode | 0o700}))
	return nil
}

// packaged returns the path of a unit that was installed with regkeep, and its text. Both are empty if there is none.
func (p *planner) packaged(unit string) (name string, text []byte, err error) {
	for _, dir := range packagedUnits() {
		if found, err := p.readRoots(path.Join(dir, unit)); found != nil || err != nil {
			return path.Join(dir, unit), cmp.Or(found, &file{}).Text, err
		}
	}
	return "", nil, nil
}

// findBin prefers the program of the installed unit, since setup may be run from a copy elsewhere.
func (p *planner) findBin() (string, error) {
	name, _, err := p.packaged(serviceUnit)
	if err != nil {
		return "", err
	}
	if name == "" {
		return p.Bin, p.tree.checkOwnersOnly(p.Bin)
	}
	options, err := p.readUnitFile(name)
	for _, o := range options {
		if o.Name == "ExecStart" {
			return strings.Trim(quotedWord.FindString(o.Value), `"`), nil
		}
	}
	return p.Bin, err
}

func (p *planner) planUnits(context.Context) (err error) {
	s := p.settings
	p.Bin, err = p.findBin()
	if err != nil {
		return err
	}
	errs := []error{p.planUnit(serviceUnit, []string{dueReload, serviceUnit},
		"systemd", "-bin", p.Bin, "-user", p.user.name, "-config", p.Config, "-state-dir", s.StateDir)}
	if s.Gateway+s.GatewayGRPC != "" {
		args := []string{"systemd-socket"}
		if s.Gateway != "" {
			args = append(args, "-gateway", s.Gateway)
		}
		if s.GatewayGRPC != "" {
			args = append(args, "-gateway-grpc", s.GatewayGRPC)
		}
		if strings.HasPrefix(s.Gateway, "unix://") || strings.HasPrefix(s.GatewayGRPC, "unix://") {
			args = append(args, "-user", p.nomad.user)
		}
		errs = append(errs, p.planUnit(socketUnit, []string{dueReload, socketUnit}, args...))
	}
	if s.AgentTokensFile != "" {
		errs = append(errs, p.planUnit(watchUnit, []string{dueReload},
			"systemd-consul-start", "-bin", p.Bin, "-config", p.Config))
	}
	return cmp.Or(cmp.Or(errs...), p.planSinksDropIn())
}

// planUnit writes a unit only where the installed one will not do, so that an upgrade brings the next.
func (p *planner) planUnit(unit string, affects []string, args ...string) error {
	name := path.Join(localUnits, unit)
	if p.isMasked(name) {
		return fmt.Errorf("%s is masked; run systemctl unmask %[1]s first", unit)
	}
	text, printErr := p.Documents.Print(args...)
	_, installed, installedErr := p.packaged(unit)
	have, readErr := p.read(name)
	if err := cmp.Or(printErr, installedErr, readErr); err != nil {
		return err
	}
	if slices.Equal(text, installed) && (have == nil || p.record.Files[name].wrote(have)) {
		return nil
	}
	return p.putUnitFile(name, text, affects...)
}

func (p *planner) putUnitFile(name string, text []byte, affects ...string) error {
	_, err := p.put(want{path: name, kind: kindUnitFile, file: file{Text: text, access: rootsOwn(0o644)},
		affects: affects})
	return err
}

func (p *planner) planSinksDropIn() error {
	writes := p.settings.AgentTokensFile != ""
	for _, t := range p.settings.Tokens() {
		writes = writes || t.TokenSink != ""
	}
	if !writes {
		return nil
	}
	text, err := p.Documents.PrintSinks(p.settings)
	if err != nil {
		return err
	}
	return p.putUnitFile(sinksDropIn, text, dueReload, serviceUnit)
}

// planStale takes away what earlier settings called for. The files of Consul and Nomad are not among them.
func (p *planner) planStale(context.Context) error {
	_, err := p.undoAll(func(name string, entry made) bool {
		isTheirs := name == consulDropIn || entry.Kind == kindNomad || entry.Kind == kindStaticToken
		return !p.wanted[name] && !isTheirs && entry.Kind != kindSettings
	})
	if slices.Contains(p.record.Dirs, handOverDir) { // a way back was begun, and not finished
		p.planDirectoryBack(handOverDir)
	}
	return err
}

// wantsLink is the link by which one of regkeep's units is enabled.
func wantsLink(unit string) string {
	if unit == socketUnit {
		return path.Join(localUnits, "sockets.target.wants", unit)
	}
	return path.Join(localUnits, "multi-user.target.wants", unit)
}

// planEnabled makes or removes the link that systemctl enable would, which an image needs too.
func (p *planner) planEnabled(unit string, enabled bool) error {
	link := wantsLink(unit)
	have, err := p.tree.readLink(link)
	if err != nil || enabled == (have != "") {
		return err
	}
	if !enabled {
		p.add(disable, kindUnit, unit, "", p.expect(dueReload),
			func(context.Context) error { return p.tree.remove(link) })
		return nil
	}
	installed, _, err := p.packaged(unit)
	if err := cmp.Or(err, p.makeDir(path.Dir(link), rootsOwn(0o755))); err != nil {
		return err
	}
	target := cmp.Or(installed, path.Join(localUnits, unit))
	p.add(enable, kindUnit, unit, "", p.expect(dueReload),
		func(context.Context) error { return p.tree.link(link, target) })
	return nil
}

func (p *planner) systemctl(args ...string) operation {
	return func(ctx context.Context) error { return p.Machine.Systemctl(ctx, args...) }
}

func (p *planner) planReload() {
	if p.due[dueReload] && !p.isImage() {
		p.add(reload, kindUnit, "systemd", "it reads the units again", p.systemctl("daemon-reload"),
			p.settle(dueReload))
	}
}

// planStart leaves regkeep running on the settings, with living tokens.
func (p *planner) planStart(ctx context.Context) error {
	hasGateway := p.settings.Gateway+p.settings.GatewayGRPC != ""
	if err := cmp.Or(p.planEnabled(serviceUnit, true), p.planEnabled(socketUnit, hasGateway)); err != nil {
		return err
	}
	p.record.Stopped = false
	if p.isImage() {
		p.record.Settings = p.settingsDigest()
		return nil
	}
	p.planReload()
	service, serviceErr := p.Machine.Unit(ctx, serviceUnit)
	socket, socketErr := p.Machine.Unit(ctx, socketUnit)
	if err := errors.Join(serviceErr, socketErr); err != nil {
		return err
	}
	// systemd opens no socket for a service that runs, and a caller of the old socket would start it again.
	switch {
	case hasGateway && (!socket.isUp() || p.due[socketUnit]):
		p.add(startOrRestart(socket), kindUnit, socketUnit, "", p.expect(serviceUnit),
			p.stopRegkeep, p.systemctl("start", socketUnit), p.settle(socketUnit))
	case !hasGateway && socket.isUp():
		p.add(stop, kindUnit, socketUnit, "", p.expect(serviceUnit), p.stopRegkeep, p.settle(socketUnit))
	}
	if !service.isUp() || p.due[serviceUnit] || p.record.Settings != p.settingsDigest() {
		p.planRestartOfRegkeep(service)
	}
	if p.due[dueTokens] {
		p.add(await, "tokens", serviceUnit, "until regkeep has living tokens", p.awaitTokens,
			p.remember(func(r *record) { r.Served = true }), p.settle(dueTokens))
	}
	return nil
}

func startOrRestart(state UnitState) setup.Action {
	if state.isUp() {
		return setup.Restart
	}
	return start
}

func (p *planner) planRestartOfRegkeep(state UnitState) {
	p.add(startOrRestart(state), kindUnit, serviceUnit, "", p.expect(dueTokens), p.systemctl("restart", serviceUnit),
		p.remember(func(r *record) { r.Settings = p.settingsDigest() }), p.settle(serviceUnit))
}

// stopRegkeep stops the socket first, or a caller would start the service again.
func (p *planner) stopRegkeep(ctx context.Context) error {
	for _, unit := range []string{socketUnit, serviceUnit} {
		state, err := p.Machine.Unit(ctx, unit)
		if err != nil {
			return err
		}
		if !state.runs() {
			continue
		}
		if err := p.Machine.Systemctl(ctx, "stop", unit); err != nil {
			return err
		}
	}
	return nil
}
